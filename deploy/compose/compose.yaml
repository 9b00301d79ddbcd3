# One gateway on PostgreSQL. See docs/deploy.md.
name: tollhouse

services:
  tollhouse:
    image: tollhouse:0.1.0
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    environment:
      # Only these two containers are on the store's network.
      TOLLHOUSE_DATABASE: postgres://tollhouse:${POSTGRES_PASSWORD:?put it in .env, in hex digits}@postgres/tollhouse?sslmode=disable
    volumes:
      - ./tollhouse.toml:/etc/tollhouse/tollhouse.toml:ro
      - ./policies:/etc/tollhouse/policies:ro
      - state:/var/lib/tollhouse
    ports: ["127.0.0.1:8700:8700", "127.0.0.1:8701:8701"]
    networks: [outside, agents, store]
    depends_on:
      postgres: { condition: service_healthy }
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    # Longer than limits.drain, so that the log is sealed.
    stop_grace_period: 40s
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: tollhouse
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put it in .env, in hex digits}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [store]
    healthcheck:
      # By TCP, since the server that sets up a new database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tollhouse]
      interval: 2s
      retries: 30
    restart: unless-stopped

networks:
  outside: {}
  store: { internal: true }
  # A container on this network alone has no way out but the gateway.
  agents:
    internal: true
    # Otherwise the host has an address on this network, and its services can be reached.
    driver_opts: { com.docker.network.bridge.inhibit_ipv4: "true" }

volumes:
  state: {}
  postgres: {}
