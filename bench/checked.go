package main

import (
	"fmt"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// checkedProxy is a proxy that hashes X-Key, with one way of finding a broken backend.
type checkedProxy struct {
	name string
	// peer is empty for Caddy.
	peer  rig.Peer
	start func(s settings, backends []string) (*rig.Process, error)
}

// Active checks come each second and may take a second, and a single one decides. A timeout is 2 s for every request.
const (
	ringPolicy   = "lb_policy consistent_ring header X-Key\n"
	headerPolicy = "lb_policy header X-Key\n"
	caddyActive  = "health_uri /health\nhealth_interval 1s\nhealth_timeout 1s\n"
	caddyTimeout = "transport http {\nresponse_header_timeout 2s\n}\n"
	// Caddy's policy sends a retry to the same backend, unless passive checks have taken that out.
	caddyPassive = "fail_duration 2s\nunhealthy_status 5xx\n"
	caddyRetries = "lb_retries 2\nlb_retry_match {\nmethod GET\n}\nlb_retry_match {\nexpression `{rp.status_code} >= 500`\n}\n"

	haproxyActive  = "option httpchk GET /health\ndefault-server check inter 1s fall 1 rise 1\n"
	haproxyRetries = "timeout server 2s\nretries 2\nretry-on all-retryable-errors\noption redispatch 1\n"

	// nginx has active checks only in its commercial edition.
	nginxRetries = "proxy_read_timeout 2s;\nproxy_next_upstream error timeout http_500 http_502 http_503 http_504;\n"
)

var checkedProxies = []checkedProxy{
	checkedCaddy("consistent_ring, no config", ringPolicy),
	checkedCaddy("consistent_ring, timeout, retries", ringPolicy+caddyTimeout+caddyRetries),
	checkedCaddy("Caddy header, defaults", headerPolicy),
	checkedCaddy("Caddy header, active checks", headerPolicy+caddyActive),
	checkedCaddy("Caddy header, active and passive checks, timeout, retries",
		headerPolicy+caddyActive+caddyPassive+caddyTimeout+caddyRetries),
	checkedHAProxy("HAProxy, defaults", ""),
	checkedHAProxy("HAProxy, active checks", haproxyActive),
	checkedHAProxy("HAProxy, active checks, timeout, retries", haproxyActive+haproxyRetries),
	checkedNginx("nginx, defaults", "", ""),
	checkedNginx("nginx, passive checks, timeout, retries", "fail_timeout=2s", nginxRetries),
	checkedNginx("nginx, no checks, timeout, retries", "max_fails=0", nginxRetries),
}

func checkedCaddy(name, options string) checkedProxy {
	return checkedProxy{name: name, start: func(s settings, backends []string) (*rig.Process, error) {
		caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\n%s}", strings.Join(backends, " "), options))
		return caddy.Process, err
	}}
}

func checkedHAProxy(name, options string) checkedProxy {
	return checkedProxy{name, rig.HAProxy, func(s settings, backends []string) (*rig.Process, error) {
		servers := linesOf("server %s %[1]s weight 100", backends)
		return rig.HAProxy.Start(s.dir, "backend app\nbalance hdr(X-Key)\nhash-type consistent\n"+options+servers)
	}}
}

func checkedNginx(name, serverOptions, proxyOptions string) checkedProxy {
	return checkedProxy{name, rig.Nginx, func(s settings, backends []string) (*rig.Process, error) {
		upstream := "upstream app {\nhash $http_x_key consistent;\n" + linesOf("server %s "+serverOptions+";", backends) + "}"
		return rig.StartNginx(s.dir, upstream, "location / {\nproxy_pass http://app;\n"+proxyOptions+"}")
	}}
}
