package consistentring

import (
	"context"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/origin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/state"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// generations is keyed by the events app, of which each config has its own.
var generations = caddy.NewUsagePool()

// generation ties the rings of one config to that config's life.
type generation struct {
	state.Config
	policies int
	// events and queue are nil for a policy that is provisioned outside a config.
	events *caddyevents.App
	queue  chan func()
}

// join adds the policy's ring to its config.
func (s *Selection) join(ctx caddy.Context, d state.Definition) (err error) {
	if s.generation, err = generationOf(ctx); err != nil {
		return err
	}
	s.generation.policies++
	d.Retired = func() bool { return ctx.Err() != nil }
	d.Reporter = &reporter{ctx, ctx.Logger(), s.generation}
	if s.ring, _, err = s.generation.Add(d); err != nil {
		return &placement.OptionError{Option: "name", Err: err}
	}
	if s.generation.events == nil {
		s.generation.StartAlone()
	}
	return nil
}

func generationOf(ctx caddy.Context) (*generation, error) {
	app, _ := ctx.AppIfConfigured("events")
	events, inConfig := app.(*caddyevents.App)
	if !inConfig {
		return new(generation), nil
	}
	shared, _, err := generations.LoadOrNew(events, func() (caddy.Destructor, error) {
		// The queue has room for a whole pool being replaced at once.
		g := &generation{events: events, queue: make(chan func(), 2*ring.MaxMembers)}
		return g, events.On("started", g)
	})
	if err != nil {
		return nil, fmt.Errorf("subscribing to the config's start: %w", err)
	}
	return shared.(*generation), nil
}

// Handle receives the "started" event, which neither validation nor a failed load emits.
func (g *generation) Handle(ctx context.Context, event caddy.Event) error {
	if event.Origin() != nil {
		// Some module's event of the same name.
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

func (g *generation) leave() error {
	if g.events == nil {
		return g.Destruct()
	}
	_, err := generations.Delete(g.events)
	return err
}

// Destruct runs when the config's last policy is cleaned up.
func (g *generation) Destruct() error {
	g.Close()
	return nil
}
