// Package fakeproxy plays Caddy's part for tests of the core and the features. It loads configs,
// runs the reverse proxy's loop of tries, and has backends in memory, all in virtual time.
//
// It imports no feature. A test adds the one that it is about in Process.Configure.
package fakeproxy

import (
	"context"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

// CheckWindow is how long a new config's active checks may need to judge a backend.
const CheckWindow = 10 * time.Second

const maxBody = 1 << 20

// Process stands for one Caddy, whose configs have one reverse proxy each.
type Process struct {
	Registry cluster.Registry
	Logs     *observer.ObservedLogs
	// Configure changes the ring of each config before that is loaded.
	Configure func(*Config)

	t       *testing.T
	logger  *zap.Logger
	running *cluster.Stage
}

// Run runs a test in virtual time, with a process that has no config yet.
func Run(t *testing.T, test func(*testing.T, *Process)) {
	bubble.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		p := &Process{Logs: logs, Configure: func(*Config) {}, t: t, logger: zap.New(core)}
		defer func() {
			p.Stop()
			// Probes end by themselves.
			time.Sleep(time.Minute)
		}()
		test(t, p)
	})
}

// Config is what a config says about one ring and its reverse proxy.
type Config struct {
	cluster.Definition
	// Settings counts only in the outermost ring.
	Settings proxy.Settings
	// Sources has the header KeyHeader, until SetSources changes that.
	Sources []source.Source
	// Read is for a feature to wrap.
	Read proxy.Reader
	// CanCheckPorts lets the ring connect to the listed backends.
	CanCheckPorts bool
	// Fallback, if it is not nil, configures a second ring that is the fallback of this one.
	Fallback func(*Config)
	// RejectedStatus is a status that lb_retry_match rejects, or 0.
	RejectedStatus int
}

// SetSources gives the ring its key sources. It comes before any feature is added.
func (c *Config) SetSources(sources ...source.Source) {
	c.Sources = sources
	c.Placement.Key = nil
	for _, s := range sources {
		c.Placement.Key = append(c.Placement.Key, s.String())
	}
}

func (p *Process) newConfig() *Config {
	c := &Config{
		Definition: cluster.Definition{
			Placement: placement.Spec{Layout: "native", VNodes: 64, Replicas: 1},
			Config: route.Config{
				Rule:            balance.DefaultRule(),
				Checks:          backend.Checks{Window: CheckWindow},
				Exiting:         func() bool { return false },
				Dialer:          func(string) backend.Dialer { return nil },
				VariesByRequest: func(string) bool { return false },
			},
			Retired: func() bool { return false },
			Logger:  p.logger,
			Emit:    func(string, report.Transition) {},
		},
		Settings: proxy.Settings{HasTransport: true, Resender: new(resender)},
		Read:     proxy.ReadKey,
	}
	c.SetSources(source.Source{Source: "header", Name: KeyHeader})
	return c
}

// Provision prepares a config and does not start it. With no backends, its upstreams are dynamic.
func (p *Process) Provision(backends ...*Backend) *Ring {
	return p.addRing(p.Registry.NewStage(), p.Configure, nil, backends)
}

// addRing takes nil for the outermost ring.
func (p *Process) addRing(stage *cluster.Stage, configure func(*Config), outer *Ring, backends []*Backend) *Ring {
	c := p.newConfig()
	configure(c)
	c.Settings.MayRetryAny = c.RejectedStatus != 0
	ring := &Ring{backends: backends, rejectedStatus: c.RejectedStatus}
	if sender, isOurs := c.Settings.Resender.(*resender); isOurs {
		sender.ring = ring
	}
	ring.Ring = proxy.Ring{
		Keys:        source.Compile(c.Sources, source.Options{MaxBody: maxBody}),
		Read:        c.Read,
		HasFallback: c.Fallback != nil,
		Settings:    &c.Settings,
		MaxBody:     maxBody,
	}
	if outer != nil {
		c.Name = "fallback"
		ring.Settings = outer.Settings
	}
	c.describePool(backends)
	var err error
	if ring.Revision, err = stage.Add(c.Definition); err != nil {
		p.t.Fatal(err)
	}
	if c.Fallback != nil {
		ring.Fallback = p.addRing(stage, c.Fallback, ring, backends)
	}
	return ring
}

func (c *Config) describePool(backends []*Backend) {
	var addresses []string
	for _, b := range backends {
		addresses = append(addresses, b.Address)
		c.Upstreams = append(c.Upstreams, b)
	}
	if addresses != nil {
		c.Static = c.Placement.Listed(addresses)
	}
	if c.CanCheckPorts {
		c.Dialer = func(address string) backend.Dialer {
			b := backends[slices.Index(addresses, address)]
			return func(context.Context) (net.Conn, error) { return b.connect() }
		}
	}
}

// Start starts a ring's config, and then ends the one before.
func (p *Process) Start(ring *Ring) {
	ring.Revision.Stage.Start()
	p.Stop()
	p.running = ring.Revision.Stage
}

// Load provisions a config and starts it.
func (p *Process) Load(backends ...*Backend) *Ring {
	ring := p.Provision(backends...)
	p.Start(ring)
	return ring
}

// Stop ends the running config, if there is one.
func (p *Process) Stop() {
	if p.running != nil {
		p.running.Close()
	}
}

// Sleep lets time pass, and then waits for the background work that is due.
func (*Process) Sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// Drain drains a backend, and fails the test if that is refused.
func (p *Process) Drain(address string) {
	p.t.Helper()
	if _, err := p.Registry.Drain(cluster.Order{Names: []string{address}}); err != nil {
		p.t.Fatal(err)
	}
}

// Status describes the first ring of the running config.
func (p *Process) Status() report.Status {
	p.t.Helper()
	status, err := p.Registry.Live()[0].Status("")
	if err != nil {
		p.t.Fatal(err)
	}
	return status
}
