package consistentring

import (
	"cmp"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// Caddy fills in these defaults only after the policy is provisioned.
const (
	defaultCheckInterval = caddy.Duration(30 * time.Second)
	defaultCheckTimeout  = caddy.Duration(5 * time.Second)
)

// verdictMargin covers the scheduling of the last check.
const verdictMargin = 250 * time.Millisecond

// relapseMargin covers a reload, and the first check after it.
const relapseMargin = time.Second

func activeChecks(parent *reverseproxy.Handler) *reverseproxy.ActiveHealthChecks {
	if checks := parent.HealthChecks; checks != nil && checks.Active != nil && checks.Active.IsEnabled() {
		return checks.Active
	}
	return nil
}

func checksOf(parent *reverseproxy.Handler) (c backend.Checks) {
	if checks := activeChecks(parent); checks != nil && parent.DynamicUpstreamsRaw == nil {
		// A new config takes every backend for healthy. After this many checks it has seen either health_fails bad ones or health_passes good ones.
		runs := max(checks.Fails, 1) + max(checks.Passes, 1) - 1
		lastCheck := caddy.Duration(runs-1) * cmp.Or(checks.Interval, defaultCheckInterval)
		c.Window = time.Duration(lastCheck+cmp.Or(checks.Timeout, defaultCheckTimeout)) + verdictMargin
		interval := time.Duration(cmp.Or(checks.Interval, defaultCheckInterval))
		c.Relapse = time.Duration(max(checks.Fails, 1)-1)*interval + relapseMargin
		c.Recheck = time.Duration(max(checks.Passes, 1)+1)*interval + time.Duration(cmp.Or(checks.Timeout, defaultCheckTimeout))
		if checks.Fails <= 1 || checks.Passes > 1 {
			c.OneCheck = time.Duration(max(checks.Passes, 1))*interval + time.Duration(cmp.Or(checks.Timeout, defaultCheckTimeout)) + verdictMargin
		}
		c.Tripped = func() bool { return parent.CB != nil && !parent.CB.OK() }
	}
	if checks := parent.HealthChecks; checks != nil && checks.Passive != nil && checks.Passive.FailDuration > 0 {
		c.FailDuration, c.MaxFails = time.Duration(checks.Passive.FailDuration), max(checks.Passive.MaxFails, 1)
	}
	return c
}

func requestLimit(u backend.Upstream) int {
	if upstream, is := u.(*reverseproxy.Upstream); is {
		return upstream.MaxRequests
	}
	return 0
}
