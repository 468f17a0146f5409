# Keeps the store in a bucket. Set STOKER_STORE to s3://BUCKET/PREFIX, and the AWS_* variables:
#   docker compose -f compose.yaml -f compose.s3.yaml up --detach
x-bucket: &bucket
  environment:
    STOKER_STORE: ${STOKER_STORE:?set it to s3://BUCKET/PREFIX}
    # Each is passed on if it is set.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
    AWS_ENDPOINT_URL_S3:
  # `inside` has no route out.
  networks: [default, inside]

services:
  server: *bucket
  worker: *bucket
