# Kimi K2.5 on AWS: a small head, and a prefill and a decode node of 8 H200s, joined by EFA.
# It has been validated against Ray's schema and EC2's, and never run. From the root of the checkout:
#   make .venv/.aws
#   ray up deploy/ray/aws.yaml
#   baton deploy deploy/kimi-k25-2-nodes.yaml --on deploy/ray/aws.yaml
#
# Replace the five ids marked "yours":
# - The subnet is private, with a NAT gateway, since a node with several interfaces gets no public
#   address. Run `ray up` from inside the VPC, or over a VPN.
# - The security group allows all traffic to and from itself, as EFA demands; from outside only
#   ports 22, 8000 and 9000; and outbound HTTPS.
# - The image is a Deep Learning Base GPU AMI on Ubuntu 24.04, for its NVIDIA and EFA drivers.
# - The placement group has the strategy `cluster`.
# - The key pair is the one whose private key `auth` names.
cluster_name: baton
max_workers: 2
provider:
  type: aws
  region: us-east-2
  use_internal_ips: true
  cache_stopped_nodes: false  # or `ray down` would only stop them, and their disks would be billed
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/baton.pem
auth_mode: token

# Ray's autoscaler chooses a node type by its resources and not its labels, so each type, the head
# too, also has its name as a resource. To let a type grow, raise both its `max_workers` and the one above.
head_node_type: head
available_node_types:
  head:
    resources: {"baton/name:head": 1000}
    max_workers: 0
    node_config:
      InstanceType: m7i.4xlarge
      ImageId: &image ami-00000000000000000  # yours
      KeyName: &key baton  # yours
      NetworkInterfaces:
        - &primary
          NetworkCardIndex: 0
          DeviceIndex: 0
          SubnetId: subnet-00000000000000000  # yours
          Groups: [sg-00000000000000000]  # yours
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  prefill:
    resources: {"baton/name:prefill": 1000, GPU: 8, memory: 1400000000000}
    min_workers: 1
    max_workers: 1
    labels: {baton/name: prefill}
    node_config: &gpus
      InstanceType: p5en.48xlarge
      ImageId: *image
      KeyName: *key
      Placement: {GroupName: baton}  # yours
      # An upgrade needs two revisions of the 595 GB of weights. This throughput reads one in ten minutes.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1500, VolumeType: gp3, Iops: 16000, Throughput: 1000}
      NetworkInterfaces:
        - {<<: *primary, InterfaceType: efa}
        - &efa {<<: *primary, InterfaceType: efa-only, DeviceIndex: 1, NetworkCardIndex: 1}
        - {<<: *efa, NetworkCardIndex: 2}
        - {<<: *efa, NetworkCardIndex: 3}
        - {<<: *efa, NetworkCardIndex: 4}
        - {<<: *efa, NetworkCardIndex: 5}
        - {<<: *efa, NetworkCardIndex: 6}
        - {<<: *efa, NetworkCardIndex: 7}
        - {<<: *efa, NetworkCardIndex: 8}
        - {<<: *efa, NetworkCardIndex: 9}
        - {<<: *efa, NetworkCardIndex: 10}
        - {<<: *efa, NetworkCardIndex: 11}
        - {<<: *efa, NetworkCardIndex: 12}
        - {<<: *efa, NetworkCardIndex: 13}
        - {<<: *efa, NetworkCardIndex: 14}
        - {<<: *efa, NetworkCardIndex: 15}
  decode:
    resources: {"baton/name:decode": 1000, GPU: 8, memory: 1400000000000}
    min_workers: 1
    max_workers: 1
    labels: {baton/name: decode}
    node_config: *gpus

file_mounts: {~/baton: .}
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
# To upgrade, raise the number below: Ray sends new code to workers only when their commands change.
setup_commands: [echo upgrade 0, ~/baton/deploy/ray/install.sh]
head_setup_commands: [make -C ~/baton .venv/.aws]
worker_setup_commands: [sudo ~/baton/deploy/efa.sh]

# `baton node` keeps Ray's control store on the head's disk, and restarts the head if it fails. These
# commands start a new cluster. To take the old one back after a reboot, run `baton node --resume`.
head_start_ray_commands:
  - baton node --drain
  - ray stop --force
  - >-
    baton node --name head -- ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
# A head that has been restarted runs these at the next upgrade, so a node that has joined skips them.
worker_start_ray_commands:
  - >-
    baton node --joined $RAY_HEAD_IP:6379 || { baton node --drain; ray stop --force;
    FI_PROVIDER=efa baton node -- ray start --address=$RAY_HEAD_IP:6379; }
