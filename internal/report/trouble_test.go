package report

import (
	"strings"
	"testing"
	"time"
)

func TestEachTroubleHasItsWordsAndItsSeverity(t *testing.T) {
	since := time.Date(2026, 1, 2, 3, 4, 5, 0, time.Local)
	silent := &Probe{Verdict: "silent", Status: 200, Since: since}
	for name, c := range map[string]struct {
		member                  Member
		warnings                []string
		state, problem, warning string
	}{
		"well": {member: Member{State: "up"}, state: "up"},
		"hung": {
			member:  Member{State: "unhealthy", Slow: true, Probe: silent},
			state:   "unhealthy, silent",
			problem: "1 of 2 backends silent: a:1 (the probe has got no response since 2026-01-02 03:04:05)",
		},
		"failing": {
			member:  Member{State: "unhealthy", Probe: &Probe{Verdict: "failing", Status: 502, Since: since}},
			state:   "unhealthy, failing",
			problem: "1 of 2 backends failing: a:1 (the probe has got status 502 since 2026-01-02 03:04:05)",
		},
		"refusing": {
			member:  Member{State: "unhealthy", Since: since},
			state:   "unhealthy, down",
			problem: "1 of 2 backends down: a:1 since 2026-01-02 03:04:05",
		},
		"erring": {
			member:  Member{State: "erring", Version: "canary"},
			state:   "erring",
			problem: "1 of 2 backends erring: a:1 of version canary (requests of many users fail)",
		},
		"slow": {
			member:  Member{State: "up", Slow: true, Delay: 0.25},
			state:   "up, slow",
			warning: "1 of 2 backends slow: a:1 (250ms a request, much slower than the others)",
		},
		"drained and hung, with users": {
			member:  Member{State: "drained", Pins: 1, Probe: silent},
			state:   "drained, silent",
			problem: "1 of 2 backends silent: a:1 (the probe has got no response since 2026-01-02 03:04:05)",
		},
		"drained and hung, without users": {member: Member{State: "drained", Probe: silent}, state: "drained, silent"},
		"the whole pool hangs": {
			member:   Member{State: "up"},
			warnings: []string{"a hint", NoneAnswers + " today"},
			state:    "up",
			problem:  NoneAnswers + " today",
			warning:  "a hint",
		},
	} {
		t.Run(name, func(t *testing.T) {
			c.member.Upstream = "a:1"
			pool := Pool{Members: []Member{c.member, {Upstream: "b:1", State: "up"}}}
			problems, warnings := Trouble(Status{Pool: pool, Warnings: c.warnings})
			if got := State(c.member); got != c.state {
				t.Errorf("the state is %q, want %q", got, c.state)
			}
			if got := strings.Join(problems, "\n"); got != c.problem {
				t.Errorf("the problems are %q, want %q", got, c.problem)
			}
			if got := strings.Join(warnings, "\n"); got != c.warning {
				t.Errorf("the warnings are %q, want %q", got, c.warning)
			}
		})
	}
}
