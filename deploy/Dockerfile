# From the top of the checkout: docker build -f deploy/Dockerfile -t tollhouse:0.1.0 .
FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --release --bin tollhouse && cp target/release/tollhouse /tollhouse

FROM debian:trixie-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends bubblewrap ca-certificates cvc5 \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 tollhouse \
 && useradd --uid 10001 --gid 10001 --home-dir /var/lib/tollhouse --shell /usr/sbin/nologin tollhouse \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/tollhouse
COPY --from=build /tollhouse /usr/local/bin/tollhouse
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
ENV TOLLHOUSE_CONFIG=/etc/tollhouse/tollhouse.toml
EXPOSE 8700 8701
ENTRYPOINT ["tollhouse"]
CMD ["serve"]
