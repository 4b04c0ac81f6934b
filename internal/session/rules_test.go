package session

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/fakeproxy"
)

// scene is a user with a session on one of two backends, and a request of theirs that is about to be judged.
type scene struct {
	*fakeproxy.Process
	visit       *Visit
	home, other *fakeproxy.Backend
}

func newScene(p *fakeproxy.Process, edit func(*Config)) *scene {
	p.Configure = func(c *fakeproxy.Config) {
		f := addPins(c)
		f.Hold = hold
		if edit != nil {
			edit(&f.Config)
		}
		c.CanCheckPorts = true
		// The cases give the verdicts themselves, as the only other backend is a backup and so no control.
		c.Probes = &route.Probes{Silence: route.DefaultSilence}
		c.Checks.MaxFails = 1
		c.Placement.Backup = []string{"other:1"}
	}
	ring := p.Load(fakeproxy.Backends("home:1", "other:1")...)
	ring.Send("k")
	e := ring.NewExchange(fakeproxy.Get("k"))
	request := proxy.ObserverOf[*Request](e)
	request.Arrival()
	view := ring.Revision.Listed()
	e.Use(view.Pool, view.Upstreams)
	return &scene{Process: p, visit: request.VisitOf(e.Try), home: ring.Backend("home:1"), other: ring.Backend("other:1")}
}

// stateOf returns what the ring knows of a backend.
func (s *scene) stateOf(b *fakeproxy.Backend) *backend.Backend {
	member, _ := s.visit.Pool.Table.MemberAt(b.Address)
	return s.visit.Pool.Backends[member]
}

// refuse closes the ports of some backends, which somebody else's request finds out, and lets time pass.
func (s *scene) refuse(d time.Duration, backends ...*fakeproxy.Backend) {
	for _, b := range backends {
		b.Refuses.Store(true)
		s.stateOf(b).Refused(time.Now(), s.visit.Pool.Dialer(b.Address))
	}
	s.Sleep(d)
}

// failChecks has some backends fail their active checks, and lets time pass.
func (s *scene) failChecks(d time.Duration, backends ...*fakeproxy.Backend) {
	for _, b := range backends {
		b.Sick.Store(true)
	}
	s.Sleep(d)
}

func (s *scene) failPassiveChecks() {
	s.home.Failures.Store(1)
	s.home.Sick.Store(true)
	s.Sleep(time.Second)
}

// failUser has home fail some of the user's requests, of which the present one is the last and comes after d.
func (s *scene) failUser(requests int, d time.Duration) {
	state := s.stateOf(s.home)
	for range requests {
		state.RunClock(s.visit.Key.Hash())
	}
	s.Sleep(d)
	s.visit.History().FailedOn = state
	s.visit.History().FailedAt = time.Now()
}

// failProbes has home fail its probes for a time, while a control passes them.
func (s *scene) failProbes(result backend.ProbeResult, d time.Duration) {
	state := s.stateOf(s.home)
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(time.Second) {
		probe, _ := state.StartProbe(backend.Site{}, time.Second, func(context.Context, backend.Site) (backend.ProbeResult, int) { return result, 0 })
		<-probe.Done
		state.Judge(probe, true)
		// A client tries it in vain. Its error keeps the ring from sending probes of its own.
		state.NoteRequest(false, time.Now())
		state.NoteResponse(false, false)
	}
}

// failWithProbes is failProbes with errors, of which the present request gets one too.
func (s *scene) failWithProbes(d time.Duration) {
	s.failProbes(backend.Failed, d)
	s.failUser(0, 0)
}

func (s *scene) failTry() { s.visit.Tried = []string{s.home.Address} }

// judge returns the name of the row that applies, or "", and the ruling.
func (s *scene) judge() (row string, verdict ruling) {
	situation := s.visit.situationOn(Of(s.visit.Pool), s.stateOf(s.home), s.home)
	applied := situation.firstRule()
	if applied == nil {
		return "", ruling{}
	}
	return applied.name, applied.then(situation)
}

func withoutHold(c *Config) { c.Hold = 0 }

// ruleCases has a case for each row of rules, by its name. The ring has hold, unless options takes that away.
var ruleCases = map[string]struct {
	options func(*Config)
	arrange func(*scene)

	leave  pin.Cause
	futile bool
	// waits is how long the request is to wait, in whole seconds.
	waits time.Duration
}{
	"without hold, a failed try ends the session": {
		options: withoutHold,
		arrange: (*scene).failTry,
		leave:   FailedAttempt,
	},
	"the backend has refused connections for hold": {
		arrange: func(s *scene) { s.refuse(hold, s.home) },
		leave:   Refused,
	},
	"it has refused for hold, and so have all others": {
		arrange: func(s *scene) { s.refuse(hold, s.home, s.other) },
		futile:  true,
	},
	"it refuses connections": {
		arrange: func(s *scene) { s.refuse(hold-time.Second, s.home) },
		waits:   time.Second,
	},
	"without hold, it fails passive checks": {
		options: withoutHold,
		arrange: (*scene).failPassiveChecks,
		leave:   PassiveChecks,
	},
	"without hold, it fails active checks": {
		options: withoutHold,
		arrange: func(s *scene) { s.failChecks(0, s.home) },
		leave:   ActiveChecks,
	},
	"it has just begun to fail active checks": {
		arrange: func(s *scene) { s.failChecks(3*time.Second, s.home) },
		waits:   hold - 3*time.Second,
	},
	"it has failed active checks for hold": {
		arrange: func(s *scene) { s.failChecks(hold+time.Second, s.home) },
		leave:   ActiveChecks,
	},
	"it has been silent for a minute": {
		arrange: func(s *scene) { s.failProbes(backend.Unanswered, time.Minute) },
		leave:   Silent,
	},
	"it has failed this request, and its probes for hold": {
		arrange: func(s *scene) { s.failWithProbes(hold) },
		leave:   Failing,
	},
	"it has failed this request, and has just begun to fail its probes": {
		arrange: func(s *scene) { s.failWithProbes(3 * time.Second) },
		waits:   hold - 3*time.Second,
	},
	"it has failed this user's requests for hold": {
		arrange: func(s *scene) { s.failUser(minFailures, hold) },
		leave:   Failing,
	},
}

func TestEachRuleHasACase(t *testing.T) {
	for _, row := range rules {
		if _, has := ruleCases[row.name]; !has {
			t.Errorf("ruleCases lacks the row %q", row.name)
		}
	}
	for name := range ruleCases {
		if !slices.ContainsFunc(rules[:], func(row rule) bool { return row.name == name }) {
			t.Errorf("the case %q is for no row", name)
		}
	}
}

func TestEachRuleAppliesInItsCase(t *testing.T) {
	for name, c := range ruleCases {
		t.Run(name, func(t *testing.T) {
			fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
				s := newScene(p, c.options)
				c.arrange(s)
				row, verdict := s.judge()
				if row != name {
					t.Fatalf("the row %q applies", row)
				}
				if verdict.leave != c.leave {
					t.Errorf("the user leaves for %q, want %q", verdict.leave, c.leave)
				}
				if verdict.futile != c.futile {
					t.Errorf("futile is %v", verdict.futile)
				}
				if waits := max(time.Until(verdict.wait.Until), 0).Round(time.Second); waits != c.waits {
					t.Errorf("the request waits for %v, want %v", waits, c.waits)
				}
			})
		})
	}
}

func TestNoRuleAppliesJustShortOfItsCase(t *testing.T) {
	for name, c := range map[string]struct {
		options func(*Config)
		arrange func(*scene)
	}{
		"a failed try, with hold": {arrange: (*scene).failTry},
		"a failed try of a strict ring": {
			options: func(c *Config) {
				c.Hold = 0
				c.Strict = true
			},
			arrange: (*scene).failTry,
		},
		"passive checks, with hold": {arrange: (*scene).failPassiveChecks},
		"active checks within linger": {
			options: func(c *Config) { c.Linger = time.Hour },
			arrange: func(s *scene) { s.failChecks(2*hold, s.home) },
		},
		"active checks that all backends fail": {arrange: func(s *scene) { s.failChecks(2*hold, s.home, s.other) }},
		"silence for less than a minute":       {arrange: func(s *scene) { s.failProbes(backend.Unanswered, 59*time.Second) }},
		"failed probes, and no failed request": {arrange: func(s *scene) { s.failProbes(backend.Failed, 2*hold) }},
		"one failure too few":                  {arrange: func(s *scene) { s.failUser(minFailures-1, 2*hold) }},
		"failures for less than hold":          {arrange: func(s *scene) { s.failUser(minFailures, hold-time.Second) }},
		"a port that has opened again": {arrange: func(s *scene) {
			s.refuse(time.Second, s.home)
			s.home.Refuses.Store(false)
			s.Sleep(time.Second)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			fakeproxy.Run(t, func(t *testing.T, p *fakeproxy.Process) {
				s := newScene(p, c.options)
				c.arrange(s)
				if row, _ := s.judge(); row != "" {
					t.Errorf("the row %q applies", row)
				}
			})
		})
	}
}
