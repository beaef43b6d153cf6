# `make docs` builds the manual into site/, with Zensical.
site_name: grpo
theme:
  font: false  # so that the site fetches nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
nav:
  - index.md
  - Tutorials: [tutorials/first-run.md, tutorials/gsm8k.md]
  - How to:
      - how-to/csv.md
      - how-to/data-and-reward.md
      - how-to/programs.md
      - how-to/judge.md
      - how-to/agent.md
      - how-to/shell-agent.md
      - how-to/environment.md
      - how-to/libraries.md
      - how-to/images.md
      - how-to/constrain.md
      - how-to/mix.md
      - how-to/warm-start.md
      - how-to/teacher.md
      - how-to/evaluate.md
      - how-to/dashboard.md
      - how-to/not-learning.md
      - how-to/plan.md
      - how-to/memory.md
      - how-to/cluster.md
      - how-to/ray.md
      - how-to/from-trl-or-verl.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/data.md
      - reference/rewards.md
      - reference/episodes.md
      - reference/agent-api.md
      - reference/sandbox.md
      - reference/models.md
      - reference/experts.md
      - reference/vllm.md
      - reference/metrics.md
      - reference/http.md
      - reference/python.md
      - reference/run-folder.md
      - reference/benchmarks.md
  - Explanation:
      - explanation/recipes.md
      - explanation/algorithm.md
      - explanation/architecture.md
      - explanation/failures.md
      - explanation/performance.md
      - explanation/code.md
