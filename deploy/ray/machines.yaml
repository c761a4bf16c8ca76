# Your own machines. From the root of the checkout:
#   ray up deploy/ray/machines.yaml
#   baton deploy deploy/small-3-nodes.yaml --on deploy/ray/machines.yaml
# Each needs Linux, Python 3.11 or later, sshd and rsync, and must accept the key below.
# For Kimi K2.5, each worker needs 700 GB free under ~/.cache, or HF_HOME set in its ~/.bashrc.
cluster_name: baton
provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2, 10.0.0.3]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519  # `ray up` copies it to the head, which starts the others
auth_mode: token

file_mounts: {~/baton: .}
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
# To upgrade, raise the number below: Ray sends new code to workers only when their commands change.
setup_commands: [echo upgrade 0, ~/baton/deploy/ray/install.sh]

# `baton node` keeps Ray's control store on the head's disk, and restarts the head if it fails. These
# commands start a new cluster. To take the old one back after a reboot, run `baton node --resume`.
head_start_ray_commands:
  - baton node --drain
  - ray stop --force
  - >-
    baton node --name head -- ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
# Every worker node runs this command, so it lists the prefill nodes by address. The rest decode.
# Ray's log monitor is off because it would keep running after `ray down`.
# A head that has been restarted runs these at the next upgrade, so a node that has joined skips them.
worker_start_ray_commands:
  - >-
    baton node --joined $RAY_HEAD_IP:6379 || { baton node --drain; ray stop --force;
    baton node --name prefill=10.0.0.2 --name decode -- ray start --address=$RAY_HEAD_IP:6379
    --include-log-monitor=false; }
