# A stand-in for your app, which answers with the name of its container.
x-app: &app
  image: caddy:2
  command: caddy respond --listen :8080 {system.hostname}
  restart: unless-stopped
  deploy:
    replicas: 3

services:
  caddy:
    build: ..
    restart: unless-stopped
    ports:
      - "127.0.0.1:8080:80"
    environment:
      RING_SECRET: ${RING_SECRET:?put a long random text into .env}
    volumes:
      - ./caddy:/etc/caddy:ro
      # Pins, drains and certificates.
      - caddy_data:/data

  # One of these serves, and deploy.sh starts the next build in the other.
  blue: *app
  green: *app

volumes:
  caddy_data:
