# Ray on machines that you already have: ray up machines.yaml
# Each needs the checkout at /opt/raynpu after `make install`, /shared mounted, and the same ~/.ray/auth_token,
# which `ray get-auth-token --generate` writes. Set the addresses and the user.
cluster_name: raynpu
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ascend
min_workers: 2
max_workers: 2
head_start_ray_commands:
  - >-
    source /opt/raynpu/.venv/bin/activate &&
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAYNPU_STORAGE=/shared/runs RAY_JOB_STOP_WAIT_TIME_S=300
    ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  # Ray counts the NPUs itself, once CANN's environment is set.
  - >-
    source /usr/local/Ascend/cann/set_env.sh && source /opt/raynpu/.venv/bin/activate &&
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=300
    ray start --address=$RAY_HEAD_IP:6379
