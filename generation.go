package consistentring

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// generations is keyed by the events app, of which each config has its own.
var generations = caddy.NewUsagePool()

// generation ties the rings of one config to that config's life.
type generation struct {
	*cluster.Stage
	responseMatcher *caddyhttp.MatchExpression
	// namesPrevious is nil until usesPrevious has searched the config.
	namesPrevious *bool
	// keepers has the proxies whose sockets the rings keep through a reload.
	keepers []*proxy
	// closers has copies of those that close their sockets at once, if the process is stopping.
	closers []reverseproxy.Handler
	// events and queue are nil for a policy that is provisioned outside a config.
	events *caddyevents.App
	queue  chan func()
}

// join adds the policy's ring to its config.
func (s *Selection) join(ctx caddy.Context, d cluster.Definition) (err error) {
	d.Exiting, d.RequestLimit = caddy.Exiting, requestLimit
	d.NewUpstream = func(dial string) backend.Upstream { return standIn(dial) }
	d.Retired = func() bool { return ctx.Err() != nil }
	d.Logger = ctx.Logger()
	d.Emit = func(ring string, t report.Transition) { s.generation.emit(ctx, d.Logger, ring, t) }
	if s.revision, err = s.generation.Add(d); err != nil {
		return &placement.OptionError{Option: "name", Err: err}
	}
	return nil
}

func generationOf(ctx caddy.Context) (*generation, error) {
	app, _ := ctx.AppIfConfigured("events")
	events, inConfig := app.(*caddyevents.App)
	if !inConfig {
		return &generation{Stage: cluster.NewLoneStage()}, nil
	}
	shared, _, err := generations.LoadOrNew(events, func() (caddy.Destructor, error) {
		// The queue has room for a whole pool being replaced at once.
		g := &generation{Stage: cluster.Process.NewStage(), events: events, queue: make(chan func(), 2*ring.MaxMembers)}
		return g, errors.Join(events.On("started", g), events.On("stopping", g))
	})
	if err != nil {
		return nil, fmt.Errorf("subscribing to the config's start: %w", err)
	}
	return shared.(*generation), nil
}

// Handle receives the "started" event, which neither validation nor a failed load emits, and "stopping".
func (g *generation) Handle(ctx context.Context, event caddy.Event) error {
	if event.Origin() != nil {
		// Some module's event of the same name.
		return nil
	}
	if event.Name() == "stopping" {
		g.returnSockets()
		return nil
	}
	origin.Forget()
	g.Start()
	// Event handlers run synchronously and may be slow, so they get a goroutine of their own.
	go func() {
		for {
			select {
			case emit := <-g.queue:
				emit()
			case <-ctx.Done():
				return
			}
		}
	}()
	return nil
}

// returnSockets lets Caddy say goodbye on each socket if the whole process is stopping.
func (g *generation) returnSockets() {
	if !caddy.Exiting() {
		return
	}
	for _, p := range g.keepers {
		// Requests still read the proxy itself. A copy shares its sockets, and without upstreams cleans up nothing else.
		closer := *p.Handler
		closer.StreamCloseDelay, closer.Upstreams = 0, nil
		g.closers = append(g.closers, closer)
	}
}

func (g *generation) emit(ctx caddy.Context, logger *zap.Logger, ring string, t report.Transition) {
	if g.events == nil {
		return
	}
	event := "ring_upstream_left"
	if t.Joined {
		event = "ring_upstream_joined"
	}
	data := map[string]any{
		"ring": ring, "pool": t.Pool, "upstream": t.Upstream, "identity": cmp.Or(t.Identity, t.Upstream), "reason": t.Reason, "share": t.Share,
	}
	select {
	case g.queue <- func() { g.events.Emit(ctx, event, data) }:
	default:
		logger.Warn("event dropped because its handlers are too slow", zap.String("ring", ring), zap.String("event", event))
	}
}

func (g *generation) leave() error {
	if g.events == nil {
		return g.Destruct()
	}
	_, err := generations.Delete(g.events)
	return err
}

// Destruct runs when the config's last policy is cleaned up.
func (g *generation) Destruct() (err error) {
	for i := range g.closers {
		err = errors.Join(err, g.closers[i].Cleanup())
	}
	g.Close()
	return err
}
