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
    depends_on:
      - app

  # A stand-in for your app, which answers with the name of its container.
  app:
    image: caddy:2
    command: caddy respond --listen :8080 {system.hostname}
    deploy:
      replicas: 3

volumes:
  caddy_data:
