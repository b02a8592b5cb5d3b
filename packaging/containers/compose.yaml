# Postgres with bq_cdc, and its sidecar. They share only the socket's directory.
#   POSTGRES_PASSWORD=... BQ_CREDENTIALS=/path/to/credentials.json docker compose up --build
# User 999 must be able to read the credentials.
name: bq-cdc

services:
  postgres:
    build:
      context: ../..
      dockerfile: packaging/containers/Dockerfile.postgres
      args:
        PG: "17"
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the user postgres}
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - data:/var/lib/postgresql/data
      - socket:/run/bq-cdc
    restart: unless-stopped

  sidecar:
    build:
      context: ../..
      dockerfile: packaging/containers/Dockerfile.sidecar
    environment:
      BQ_CDC_CREDENTIALS_FILE: /run/secrets/google
    secrets:
      - google
    volumes:
      - socket:/run/bq-cdc
    # It then stops first, while Postgres can still record its offsets.
    depends_on:
      - postgres
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    stop_grace_period: 20s
    restart: unless-stopped

volumes:
  data:
  socket:

secrets:
  google:
    file: ${BQ_CREDENTIALS:?name a file of Google credentials}
