package consistentring

import (
	"cmp"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/render"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
)

// Caddy fills in these defaults only after the policy is provisioned.
const (
	defaultProbeInterval = caddy.Duration(30 * time.Second)
	defaultProbeTimeout  = caddy.Duration(5 * time.Second)
)

// verdictMargin covers the scheduling of the last probe.
const verdictMargin = 250 * time.Millisecond

func activeChecks(parent *reverseproxy.Handler) *reverseproxy.ActiveHealthChecks {
	if checks := parent.HealthChecks; checks != nil && checks.Active != nil && checks.Active.IsEnabled() {
		return checks.Active
	}
	return nil
}

// judgingTimes returns how long a new config's active checks may need to find
// a backend unhealthy, and how long its passive checks remember a failure.
func judgingTimes(parent *reverseproxy.Handler) (active, passive time.Duration) {
	if checks := activeChecks(parent); checks != nil && parent.DynamicUpstreamsRaw == nil {
		lastProbe := caddy.Duration(max(checks.Fails, 1)-1) * cmp.Or(checks.Interval, defaultProbeInterval)
		active = time.Duration(lastProbe+cmp.Or(checks.Timeout, defaultProbeTimeout)) + verdictMargin
	}
	if checks := parent.HealthChecks; checks != nil && checks.Passive != nil {
		passive = time.Duration(checks.Passive.FailDuration)
	}
	return active, passive
}

// reporter turns what happens on a ring into log entries and events.
type reporter struct {
	ctx        caddy.Context
	logger     *zap.Logger
	generation *generation
}

func (r *reporter) Transition(ring string, t state.Transition) {
	fields := []zap.Field{
		zap.String("ring", ring), optional("pool", t.Pool), zap.String("upstream", t.Upstream), optional("identity", t.Identity),
		zap.String("reason", t.Reason), zap.Float64("share", t.Share),
	}
	event := "ring_upstream_joined"
	if t.Joined {
		r.logger.Info("upstream joined ring", fields...)
	} else {
		level := zap.InfoLevel
		if t.Reason == "unhealthy" {
			level = zap.WarnLevel
		}
		r.logger.Log(level, "upstream left ring", append(fields, zap.Reflect("heirs", t.Heirs))...)
		event = "ring_upstream_left"
	}
	if r.generation.events == nil {
		return
	}
	data := map[string]any{
		"ring": ring, "pool": t.Pool, "upstream": t.Upstream, "identity": cmp.Or(t.Identity, t.Upstream), "reason": t.Reason, "share": t.Share,
	}
	select {
	case r.generation.queue <- func() { r.generation.events.Emit(r.ctx, event, data) }:
	default:
		r.logger.Warn("event dropped because its handlers are too slow", zap.String("ring", ring), zap.String("event", event))
	}
}

func (r *reporter) Changed(ring string, c state.Change) {
	fields := []zap.Field{zap.String("ring", ring), optional("pool", c.Pool), zap.String("fingerprint", c.Fingerprint), zap.Int("members", c.Members)}
	switch {
	case c.Previous != "":
		r.logger.Info("ring changed", append(fields, zap.String("previous", c.Previous), zap.Float64("moved", c.Moved))...)
	case c.Pool == "":
		r.logger.Info("ring ready", fields...)
	default:
		// Clients decide how many such pools there are.
		r.logger.Debug("ring ready", fields...)
	}
}

func (r *reporter) Reassigned(ring string, m state.Reassignment) {
	r.logger.Info("request reassigned", zap.String("ring", ring),
		zap.String("from", m.From), optional("from_identity", m.FromIdentity),
		zap.String("to", m.To), optional("to_identity", m.ToIdentity),
		zap.Stringer("reason", m.Reason), zap.String("key_hash", state.FormatHash(m.KeyHash)), optional("key", m.Key),
		zap.Uint64("suppressed", m.Suppressed))
}

func (r *reporter) Refused(ring, pool string, err error) {
	r.logger.Error("pool cannot form a ring; using the fallback policy", zap.String("ring", ring), optional("pool", pool), zap.Error(err))
}

func (r *reporter) Unchecked(ring string) {
	r.logger.Warn("active health checks do not cover dynamic upstreams; use fail_duration and lb_retries for them", zap.String("ring", ring))
}

// optional is for text that may be missing and may come from a client.
func optional(name, value string) zap.Field {
	if value == "" {
		return zap.Skip()
	}
	return zap.String(name, render.Printable(value))
}
