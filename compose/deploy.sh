#!/bin/sh
# Starts the new build in the version that does not serve, switches to it, and stops the other once its users have left.
set -eu
cd "$(dirname "$0")"

status=$(docker compose exec -T caddy caddy ring status)
if echo "$status" | grep -q '^blue  *drained'; then new=blue old=green; else new=green old=blue; fi

docker compose up --detach --build --force-recreate "$new"
docker compose exec -T caddy caddy ring switch "$new" --within 1h --wait
docker compose stop "$old"
