# docker compose -f launch/compose.yaml up --build
services:
  grpo:
    build: ..
    image: grpo
    # To open the dashboard, put localhost in place of the host in the link that the run prints.
    command: [train, --config, quickstart, service.host=0.0.0.0]
    ports: ["127.0.0.1:8000:8000"]
    environment: [HF_TOKEN]
    volumes:
      - runs:/work/runs
      - cache:/cache
      # - ./my-task:/work/task:ro    # then --config task/task.yaml
    shm_size: 16gb              # for NCCL, and for weights on their way to vLLM
    stop_grace_period: 16m      # supervisor.save_timeout, and a minute to close
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
volumes:
  runs:
  cache:
