global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each cluster, with one target: any router answers for the whole cluster.
  # The alert rules match jobs whose names begin with "baton".
  - job_name: baton
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # A file with a key from `baton keys create --read-only`. A cluster without keys needs none.
    authorization:
      credentials_file: admin.key
