# A server, two workers and Valkey on one host. docs/deployment.md says how to make the secrets.
name: stoker

x-stoker: &stoker
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    # From your environment, if they are set there. The Dockerfile explains them.
    args: [TORCH, TORCH_INDEX]
  restart: unless-stopped
  init: true
  environment:
    STOKER_BROKER: redis://valkey:6379
    # For a bucket, add compose.s3.yaml, which also gives the workers a way out to it.
    STOKER_STORE: /data
    STOKER_MAX_SIZE: 50GB
  volumes: [store:/data]
  depends_on:
    valkey: { condition: service_healthy }

services:
  server:
    <<: *stoker
    command: [serve, --host, 0.0.0.0, --token-file, /run/secrets/tokens]
    secrets: [tokens]
    ports: ["7311:7311"]
    networks: [default, inside]
  worker:
    <<: *stoker
    command: [worker, --jobs, "2", --signing-key, /run/secrets/signing_key]
    secrets: [signing_key]
    deploy: { replicas: 2 }
    networks: [inside]
  valkey:
    image: valkey/valkey:9
    command: [valkey-server, --appendonly, "yes", --appendfsync, always]
    restart: unless-stopped
    volumes: [valkey:/data]
    networks: [inside]
    healthcheck: { test: [CMD, valkey-cli, ping], interval: 2s }

networks:
  inside: { internal: true }
volumes: { store: {}, valkey: {} }
secrets:
  tokens: { file: secrets/tokens }
  signing_key: { file: secrets/signing.pem }
