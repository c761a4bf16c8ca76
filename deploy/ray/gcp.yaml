# Kimi K2.5 on Google Cloud: a small head, and a prefill and a decode node of 8 H200s, joined by RoCE.
# It has been validated against Ray's schema and Compute Engine's, and never run. From the root of
# the checkout:
#   make .venv/.gcp
#   ray up deploy/ray/gcp.yaml
#   baton deploy deploy/kimi-k25-2-nodes.yaml --on deploy/ray/gcp.yaml
#
# Replace the project, the zone and the reservation, and make these networks first:
# - baton-0, with Cloud NAT, and a firewall that allows all traffic within it, and from outside only
#   ports 22, 8000 and 9000. No node has a public address: run `ray up` inside it, or over a VPN.
# - baton-1, another ordinary network, which this machine type demands.
# - One with the zone's RoCE network profile, and the subnets baton-rdma-0 to baton-rdma-7.
cluster_name: baton
max_workers: 2
provider:
  type: gcp
  project_id: your-project
  region: us-central1
  availability_zone: us-central1-b
  use_internal_ips: true
auth:
  ssh_user: ubuntu
auth_mode: token

# Ray's autoscaler chooses a node type by its resources and not its labels, so each type, the head
# too, also has its name as a resource. To let a type grow, raise both its `max_workers` and the one above.
head_node_type: head
available_node_types:
  head:
    resources: {"baton/name:head": 1000}
    max_workers: 0
    node_config:
      machineType: n2-standard-16
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: "200"
            # The same on all nodes, since Ray demands one version of Python.
            sourceImage: &image projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
      networkInterfaces:
        - &primary {nicType: GVNIC, subnetwork: regions/us-central1/subnetworks/baton-0}
  prefill:
    resources: {"baton/name:prefill": 1000, GPU: 8, memory: 2000000000000}
    min_workers: 1
    max_workers: 1
    labels: {baton/name: prefill}
    node_config: &gpus
      machineType: a3-ultragpu-8g
      scheduling: {onHostMaintenance: TERMINATE, provisioningModel: RESERVATION_BOUND, instanceTerminationAction: DELETE}
      reservationAffinity:
        consumeReservationType: SPECIFIC_RESERVATION
        key: compute.googleapis.com/reservation-name
        values: [your-reservation]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            # An upgrade needs two revisions of the 595 GB of weights. This disk reads one in five minutes.
            diskSizeGb: "1500"
            diskType: zones/us-central1-b/diskTypes/hyperdisk-balanced
            provisionedIops: "16000"
            provisionedThroughput: "2400"
            sourceImage: *image
      networkInterfaces:
        - *primary
        - {nicType: GVNIC, subnetwork: regions/us-central1/subnetworks/baton-1}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-0}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-1}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-2}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-3}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-4}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-5}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-6}
        - {nicType: MRDMA, subnetwork: regions/us-central1/subnetworks/baton-rdma-7}
  decode:
    resources: {"baton/name:decode": 1000, GPU: 8, memory: 2000000000000}
    min_workers: 1
    max_workers: 1
    labels: {baton/name: decode}
    node_config: *gpus

file_mounts: {~/baton: .}
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
# To upgrade, raise the number below: Ray sends new code to workers only when their commands change.
setup_commands: [echo upgrade 0, ~/baton/deploy/ray/install.sh]
head_setup_commands: [make -C ~/baton .venv/.gcp]
worker_setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -y -q rdma-core ibverbs-providers

# `baton node` keeps Ray's control store on the head's disk, and restarts the head if it fails. These
# commands start a new cluster. To take the old one back after a reboot, run `baton node --resume`.
head_start_ray_commands:
  - baton node --drain
  - ray stop --force
  - >-
    baton node --name head -- ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
# Each RDMA port has its own subnet. UCX would join only ports that the kernel has a route between,
# and copy KV between the others through host memory.
# A head that has been restarted runs these at the next upgrade, so a node that has joined skips them.
worker_start_ray_commands:
  - >-
    baton node --joined $RAY_HEAD_IP:6379 || { baton node --drain; ray stop --force;
    UCX_IB_ROCE_REACHABILITY_MODE=all baton node -- ray start --address=$RAY_HEAD_IP:6379; }
