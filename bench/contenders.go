package main

import (
	"fmt"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// contender is a proxy that hashes X-Key. Caddy's have a policy, and the others a peer.
type contender struct {
	name   string
	policy string
	peer   rig.Peer
	// checked adds health checks and retries, and slowStart a ramp of that duration.
	checked, pinned bool
	// fills tells a cache where a key was before.
	fills     bool
	slowStart string
}

var (
	ours    = contender{name: "consistent_ring", policy: "consistent_ring"}
	pinned  = contender{name: "consistent_ring with pin", policy: "consistent_ring", pinned: true}
	header  = contender{name: "Caddy header", policy: "header"}
	haproxy = contender{name: "HAProxy bounded", peer: rig.HAProxy}
	nginx   = contender{name: "nginx", peer: rig.Nginx}
)

// installed leaves out the peers that are missing, and says so among the results.
func installed(all ...contender) (found []contender) {
	for _, c := range all {
		if _, err := c.peer.Find(); c.peer != "" && err != nil {
			fmt.Printf("\nLeft out: %s, because %v\n", c.name, err)
		} else {
			found = append(found, c)
		}
	}
	return found
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

// policyLine gives the options to our policy alone.
func (c contender) policyLine(options string) string {
	if c.policy == "header" {
		return "lb_policy header X-Key"
	}
	return "lb_policy consistent_ring header X-Key {\n" + options + "\n}"
}

func (c contender) start(dir string, backends []string) (*rig.Process, error) {
	var config strings.Builder
	switch c.peer {
	case rig.HAProxy:
		config.WriteString("backend app\nbalance hdr(X-Key)\nhash-type consistent\nhash-balance-factor 125\nhttp-reuse always\n")
		config.WriteString(when(c.checked, "retries 2\noption redispatch 1\ndefault-server check inter 200ms fall 1 rise 1\n"))
		for i, address := range backends {
			// The default weight of 1 would give each server only 16 points, and HAProxy a handicap.
			fmt.Fprintf(&config, "server s%d %s weight 100 %s\n", i, address, when(c.slowStart != "", "slowstart "+c.slowStart))
		}
		return c.peer.Start(dir, config.String())
	case rig.Nginx:
		for _, address := range backends {
			fmt.Fprintf(&config, "server %s fail_timeout=1s;\n", address)
		}
		return c.peer.Start(dir, "upstream app {\nhash $http_x_key consistent;\n"+config.String()+"keepalive 512;\n}")
	}
	caddy := rig.NewCaddy(dir)
	err := caddy.Start(caddy.Caddyfile("", fmt.Sprintf("reverse_proxy %s {\n%s\n%s\n}", strings.Join(backends, " "),
		c.policyLine(when(c.slowStart != "", "slow_start "+c.slowStart)+when(c.pinned, "\npin")),
		when(c.checked, "health_uri /health\nhealth_interval 200ms\nfail_duration 200ms\nlb_retries 2")+when(c.fills, "\nheader_up X-Previous {rp.ring.previous}"))))
	return caddy.Process, err
}
