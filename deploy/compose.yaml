# A cluster and an S3 server on one machine, and a job that trains from S3 to S3. See docs/deploying.md.
name: dasktree

x-dasktree: &dasktree
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: [/scratch]
  environment:
    AWS_ACCESS_KEY_ID: &access-key ${S3_ACCESS_KEY:?choose a user name for the S3 server}
    AWS_SECRET_ACCESS_KEY: &secret-key ${S3_SECRET_KEY:?choose a password of 8 or more characters for the S3 server}
    AWS_ENDPOINT_URL: http://s3:9000
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"

x-patience: &patience
  interval: 5s
  timeout: 10s
  start_period: 60s

services:
  s3:
    build:
      context: .
      dockerfile: minio.Dockerfile
    command: minio server /data --address 0.0.0.0:9000 --quiet
    environment:
      MINIO_ROOT_USER: *access-key
      MINIO_ROOT_PASSWORD: *secret-key
      MINIO_BROWSER: "off"
      MINIO_CALLHOME_ENABLE: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["objects:/data"]
    healthcheck:
      <<: *patience
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]

  bucket:
    <<: *dasktree
    command:
      - python
      - -c
      - |
        import s3fs
        s3 = s3fs.S3FileSystem()
        s3.makedirs("dasktree", exist_ok=True)
        s3.put_file("/examples/flights.parquet", "dasktree/flights.parquet")
    volumes: [/scratch, "../examples:/examples:ro"]
    depends_on:
      s3: {condition: service_healthy}

  scheduler:
    <<: *dasktree
    command: dask scheduler --host 0.0.0.0 --port 8786 --dashboard-address 0.0.0.0:8787
    # Whoever reaches the scheduler can run code on the cluster.
    ports: ["127.0.0.1:8786:8786", "127.0.0.1:8787:8787"]
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8787/health')"]

  worker:
    <<: *dasktree
    command: >-
      dask worker tcp://scheduler:8786 --nthreads 2 --memory-limit 2GiB
      --local-directory /scratch --dashboard-address 0.0.0.0:8788
    restart: on-failure
    deploy:
      replicas: 2
      resources:
        limits: {memory: 2G}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8788/health')"]
    depends_on:
      scheduler: {condition: service_healthy}

  train:
    <<: *dasktree
    command: >-
      dasktree train s3://dasktree/flights.parquet --target "arr_delay > 15" --drop arr_time,air_time
      --set n_estimators=100 --scheduler tcp://scheduler:8786
      --checkpoint s3://dasktree/checkpoint.json --out s3://dasktree/model.json
    stop_grace_period: 2m
    depends_on:
      bucket: {condition: service_completed_successfully}
      worker: {condition: service_healthy}

volumes:
  objects:
