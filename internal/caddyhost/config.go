package caddyhost

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// configs is keyed by the events app, of which each config has its own.
var configs = caddy.NewUsagePool()

// Config ties the rings of one of Caddy's configs to that config's life.
type Config struct {
	stage *cluster.Stage
	// responseMatcher is nil until it is first needed.
	responseMatcher *caddyhttp.MatchExpression
	// mentions has the answers of Mentions.
	mentions map[string]bool
	// socketKeepers has the proxies whose sockets the rings keep through a reload.
	socketKeepers []*Proxy
	// socketClosers has copies of those that close their sockets at once, if the process is stopping.
	socketClosers []reverseproxy.Handler
	// events and queue are nil for a policy that is provisioned outside a config.
	events *caddyevents.App
	queue  chan func()
}

// JoinConfig returns the config that a policy is being provisioned in. The policy calls Leave when it is cleaned up.
func JoinConfig(ctx caddy.Context) (*Config, error) {
	if err := requireAssumptions(ctx, everyRing); err != nil {
		return nil, err
	}
	app, _ := ctx.AppIfConfigured("events")
	events, inConfig := app.(*caddyevents.App)
	if !inConfig {
		return &Config{stage: cluster.NewLoneStage()}, nil
	}
	shared, _, err := configs.LoadOrNew(events, func() (caddy.Destructor, error) {
		// The queue has room for a whole pool being replaced at once.
		c := &Config{stage: cluster.Process.NewStage(), mentions: map[string]bool{}, events: events, queue: make(chan func(), 2*ring.MaxMembers)}
		return c, errors.Join(events.On("started", c), events.On("stopping", c))
	})
	if err != nil {
		return nil, fmt.Errorf("subscribing to the config's start: %w", err)
	}
	return shared.(*Config), nil
}

// Add adds a ring to the config, and returns the revision that it shares with any equal ring there.
func (c *Config) Add(ctx caddy.Context, d cluster.Definition) (*cluster.Revision, error) {
	logger := ctx.Logger()
	d.Logger = logger
	d.Exiting = caddy.Exiting
	d.Retired = func() bool { return ctx.Err() != nil }
	d.Emit = func(ring string, t report.Transition) { c.emit(ctx, logger, ring, t) }
	revision, err := c.stage.Add(d)
	if err != nil {
		return nil, &placement.OptionError{Option: "name", Err: err}
	}
	return revision, nil
}

// Handle receives the "started" event, which neither validation nor a failed load emits, and "stopping".
func (c *Config) Handle(ctx context.Context, event caddy.Event) error {
	if event.Origin() != nil {
		// Some module's event of the same name.
		return nil
	}
	if event.Name() == "stopping" {
		c.returnSockets()
		return nil
	}
	origin.Forget()
	c.stage.Start()
	// Event handlers run synchronously and may be slow, so they get a goroutine of their own.
	go func() {
		for {
			select {
			case emit := <-c.queue:
				emit()
			case <-ctx.Done():
				return
			}
		}
	}()
	return nil
}

// returnSockets lets Caddy say goodbye on each socket if the whole process is stopping.
func (c *Config) returnSockets() {
	if !caddy.Exiting() {
		return
	}
	for _, p := range c.socketKeepers {
		// Requests still read the proxy itself. A copy shares its sockets, and without upstreams cleans up nothing else.
		closer := *p.Handler
		closer.StreamCloseDelay = 0
		closer.Upstreams = nil
		c.socketClosers = append(c.socketClosers, closer)
	}
}

func (c *Config) emit(ctx caddy.Context, logger *zap.Logger, ring string, t report.Transition) {
	if c.events == nil {
		return
	}
	event := "ring_upstream_left"
	if t.Joined {
		event = "ring_upstream_joined"
	}
	data := map[string]any{
		"ring":     ring,
		"pool":     t.Pool,
		"upstream": t.Upstream,
		"identity": cmp.Or(t.Identity, t.Upstream),
		"reason":   t.Reason,
		"share":    t.Share,
	}
	select {
	case c.queue <- func() { c.events.Emit(ctx, event, data) }:
	default:
		logger.Warn("event dropped because its handlers are too slow", zap.String("ring", ring), zap.String("event", event))
	}
}

// Leave undoes JoinConfig.
func (c *Config) Leave() error {
	if c.events == nil {
		return c.Destruct()
	}
	_, err := configs.Delete(c.events)
	return err
}

// Destruct runs when the config's last policy is cleaned up.
func (c *Config) Destruct() (err error) {
	for i := range c.socketClosers {
		err = errors.Join(err, c.socketClosers[i].Cleanup())
	}
	c.stage.Close()
	return err
}

// anyResponse returns a matcher that matches every response. It is compiled once for each config, as that is slow.
func (c *Config) anyResponse(ctx caddy.Context) (*caddyhttp.MatchExpression, error) {
	if c.responseMatcher != nil {
		return c.responseMatcher, nil
	}
	matcher := &caddyhttp.MatchExpression{Expr: "{http.reverse_proxy.status_code} >= 0"}
	if err := matcher.Provision(ctx); err != nil {
		return nil, fmt.Errorf("preparing retries: %w", err)
	}
	c.responseMatcher = matcher
	return matcher, nil
}

// Mentions reports whether the config may use a placeholder. Any handler may read it, before or after
// the proxy, so the whole HTTP app is searched. If that cannot be had, the answer is yes.
func (c *Config) Mentions(ctx caddy.Context, parent *reverseproxy.Handler, placeholder string) bool {
	if answer, known := c.mentions[placeholder]; known {
		return answer
	}
	whole := configOf(ctx)
	if whole == nil || parent == nil || c.events == nil {
		return true
	}
	// Caddy keeps an app's JSON until that app is provisioned.
	if app := whole.AppsRaw["http"]; app != nil {
		c.mentions[placeholder] = bytes.Contains(app, []byte(placeholder))
		return c.mentions[placeholder]
	}
	if serverOf(ctx) != nil {
		return true
	}
	// The proxy is loaded outside the HTTP app.
	return bytes.Contains(caddyconfig.JSON(parent, nil), []byte(placeholder))
}

// configOf returns the config that is being provisioned, which Caddy keeps in a private field, or nil.
func configOf(ctx caddy.Context) *caddy.Config {
	field := reflect.ValueOf(ctx).FieldByName("cfg")
	if !field.IsValid() || field.Type() != reflect.TypeFor[*caddy.Config]() {
		return nil
	}
	return (*caddy.Config)(field.UnsafePointer())
}
