# Builds Caddy with this module. Keep the version in step with go.mod.
ARG CADDY_VERSION=2.11.9

FROM caddy:${CADDY_VERSION}-builder AS builder
COPY . /src
RUN xcaddy build --output /usr/bin/caddy --with github.com/caddyconsistentring/caddy-consistent-ring@v0.0.0=/src

FROM caddy:${CADDY_VERSION}
COPY --from=builder /usr/bin/caddy /usr/bin/caddy
