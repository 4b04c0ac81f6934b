#!/bin/sh
# Builds Caddy with this module, through xcaddy.
#
#   ./xcaddy.sh [XCADDY FLAGS]       writes ./caddy
#   ./xcaddy.sh run [XCADDY FLAGS]   also serves Caddyfile.example with it
set -eu

xcaddy_version=v0.4.5
module=github.com/caddyconsistentring/caddy-consistent-ring
source=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

serve=false
case ${1-} in
run) serve=true && shift ;;
-h | --help) sed -n '2,5s/^# \{0,1\}//p' "$0" && exit ;;
'' | -*) ;;
*) echo "xcaddy.sh: unknown argument '$1'; use run, or flags such as --with MODULE" >&2 && exit 2 ;;
esac

if ! command -v go >/dev/null; then
	echo "xcaddy.sh: Go is not on the PATH; install it from https://go.dev/dl" >&2
	exit 1
fi

output=./caddy previous=
for argument; do
	case $previous:$argument in
	--output:*) output=$argument ;;
	*:--output=*) output=${argument#*=} ;;
	esac
	previous=$argument
done

caddy_version=${CADDY_VERSION:-$(awk '$1 == "github.com/caddyserver/caddy/v2" { print $2 }' "$source/go.mod")}

# Without a version, xcaddy would ask the module proxy about a module that it does not have.
set -- build "$caddy_version" --output "$output" --with "$module@v0.0.0=$source" "$@"
case $(xcaddy version 2>/dev/null) in
"$xcaddy_version" | "$xcaddy_version "*) xcaddy "$@" ;;
*)
	# GOOS and GOARCH are meant for Caddy; xcaddy itself has to run here.
	GOOS='' GOARCH='' go run -exec "env GOOS=${GOOS-} GOARCH=${GOARCH-}" "github.com/caddyserver/xcaddy/cmd/xcaddy@$xcaddy_version" "$@"
	;;
esac

if $serve; then
	case $output in */*) ;; *) output=./$output ;; esac
	exec "$output" run --config "$source/Caddyfile.example" --adapter caddyfile
fi
