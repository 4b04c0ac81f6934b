#!/bin/sh
# Starts the new build in the version that does not serve, switches to it, and stops the other once its users have left.
set -eu
cd "$(dirname "$0")"

ring() { docker compose exec -T caddy caddy ring "$@"; }

# The version that gets no new users is free, once the users of the last deploy have left it.
status=$(ring status)
if echo "$status" | grep -q '^blue .* 0\.00% '; then new=blue old=green; else new=green old=blue; fi
if echo "$status" | grep -q "^$new  *drained"; then ring drain "$new" --wait; fi

docker compose up --detach --build --force-recreate "$new"
ring switch "$new" --within 1h --wait
docker compose stop "$old"
