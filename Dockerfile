# The vLLM makers' CUDA image has vLLM, torch and transformers. Any base with Python 3.11 or later and its venv
# module works too, as in --build-arg BASE=python:3.12-slim for a CPU.
ARG BASE=vllm/vllm-openai:v0.31.0
FROM ${BASE}
USER root

WORKDIR /opt/grpo
COPY pyproject.toml constraints.txt README.md LICENSE NOTICE ./
COPY grpo grpo
COPY configs configs
COPY examples examples
COPY launch launch
# The environment sees the base's packages, so only what the base lacks is installed.
RUN { command -v pkill || { apt-get update && apt-get install --yes --no-install-recommends procps; }; } \
    && python3 -m venv --system-site-packages .venv \
    && .venv/bin/python launch/install.py \
    && rm -r grpo configs examples \
    && useradd --uid 10001 --user-group --create-home grpo \
    && install -d -o grpo -g grpo /work /work/runs /cache

ENV PATH=/opt/grpo/.venv/bin:${PATH} HOME=/home/grpo HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache GRPO_PORT=8000
USER 10001:10001
WORKDIR /work
VOLUME ["/work/runs", "/cache"]
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', os.environ['GRPO_PORT']); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["/opt/grpo/launch/entrypoint.sh"]
CMD ["--help"]
