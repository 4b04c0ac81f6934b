package integration

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// facts holds what was observed of one request, by names such as "status" or "passive failures".
// A fact that is missing and one that is empty are the same.
type facts map[string]string

// contenders is a set of policies, each with the kind of client that uses it.
type contenders uint8

const (
	// caddysPolicy is Caddy's own header policy, with which the others are compared.
	caddysPolicy contenders = 1 << iota
	headerRing
	// newcomer is a visitor of a browser ring who has no cookie yet, and returningUser is one who has.
	newcomer
	returningUser
	// promptRing finds a key in a chat, and in no other request.
	promptRing

	// unpinned has the rings in which the client has no backend to stay on.
	unpinned = headerRing | newcomer | promptRing
	// keyless has those that are free to send a GET anywhere.
	keyless = newcomer | promptRing
)

var contenderNames = map[contenders]string{
	caddysPolicy:  "caddy",
	headerRing:    "header",
	newcomer:      "newcomer",
	returningUser: "returning",
	promptRing:    "prompt",
}

// scenario is a row of the table: a config, a client, and what the backends do with its request.
type scenario struct {
	name string
	// clients has the protocols over which the scenario is run. The default is HTTP/1.1.
	clients []clientProtocol
	backend backendProtocol
	// proxy goes into the block of reverse_proxy, and site beside it.
	proxy, site string
	// spare adds a backend that is in no pool and never stops. site names it as SPARE.
	spare bool
	// stopped says which backends refuse connections.
	stopped stoppedBackends
	// deadApp has the backend of the client's first visit answer 503 from then on, also to probes.
	deadApp bool
	// without has the rings to which the scenario does not apply.
	without contenders

	client func(*trial)
	// answers has one entry for each time that the request reaches a backend. The last one repeats.
	answers []backendScript

	// caddy has facts that Caddy's policy must show. They prove that the scenario does what its name says.
	caddy facts
	// allowed has every way in which a ring differs from Caddy's policy.
	allowed []difference
}

// difference says what some rings do in place of what Caddy's policy does. It is required, and not just
// tolerated: the named facts must have exactly these values, and all others must still equal Caddy's.
type difference struct {
	rings   contenders
	because promise
	// like names another scenario. If it is set, the rings are compared with what Caddy's policy does in that one.
	// That is how a ring's success is described where Caddy's policy fails.
	like    string
	instead facts
}

// promise is a sentence of the manual, and the page under docs/ on which it stands.
type promise struct{ page, sentence string }

// TestRingsDifferFromCaddysPolicyOnlyAsTheManualSays sends each scenario through Caddy's header policy and through
// the rings. Every such trial has its own site and its own three backends, so that none affects another.
func TestRingsDifferFromCaddysPolicyOnlyAsTheManualSays(t *testing.T) {
	t.Parallel()
	var comparisons [][]*trial
	for _, s := range scenarios() {
		for _, protocol := range s.protocols() {
			comparisons = append(comparisons, trialsOf(s, protocol))
		}
	}
	runTrials(t, slices.Concat(comparisons...))

	baselines := map[string]facts{}
	for _, trials := range comparisons {
		baselines[trials[0].title()] = trials[0].facts
	}
	for _, trials := range comparisons {
		baseline, rings := trials[0], trials[1:]
		t.Run(baseline.title(), func(t *testing.T) {
			wantScenarioShown(t, baseline)
			for _, ring := range rings {
				wantFacts(t, ring, baselines)
			}
		})
	}
}

func TestEveryAllowedDifferenceQuotesTheManual(t *testing.T) {
	t.Parallel()
	promises := map[promise]bool{}
	for _, p := range sharedPromises {
		promises[p] = true
	}
	for _, s := range scenarios() {
		for _, d := range s.allowed {
			promises[d.because] = true
		}
	}
	for p := range promises {
		page, err := os.ReadFile(filepath.Join("..", "docs", p.page))
		must(t, err)
		if p.sentence == "" || !strings.Contains(string(page), p.sentence) {
			t.Errorf("docs/%s does not say %q", p.page, p.sentence)
		}
	}
}

func (s scenario) protocols() []clientProtocol {
	if s.clients == nil {
		return []clientProtocol{overHTTP11}
	}
	return s.clients
}

// trialsOf returns the trials that are compared with each other. The first is that of Caddy's policy.
func trialsOf(s scenario, protocol clientProtocol) (trials []*trial) {
	for _, who := range slices.Sorted(maps.Keys(contenderNames)) {
		if who&s.without == 0 {
			trials = append(trials, newTrial(s, protocol, who))
		}
	}
	return trials
}

func wantScenarioShown(t *testing.T, baseline *trial) {
	t.Helper()
	if len(baseline.scenario.caddy) == 0 {
		t.Error("the scenario does not say what Caddy's policy does")
	}
	if stall := baseline.facts["stalled"]; stall != "" {
		t.Errorf("with Caddy's policy the scenario stalled: %s", stall)
	}
	for name, want := range baseline.scenario.caddy {
		if got := baseline.facts[name]; got != want {
			t.Errorf("with Caddy's policy, %s is %q, want %q", name, got, want)
		}
	}
}

// wantFacts compares a ring's trial with that of Caddy's policy. baselines has the facts of those by their titles.
func wantFacts(t *testing.T, ring *trial, baselines map[string]facts) {
	t.Helper()
	who := contenderNames[ring.contender]
	want := ring.withCookie(baselines[ring.title()])
	for _, d := range ring.scenario.allowed {
		if d.rings&ring.contender == 0 {
			continue
		}
		before := maps.Clone(want)
		if d.like != "" {
			other, found := baselines[titleOf(d.like, ring.protocol)]
			if !found {
				t.Fatalf("there is no scenario %q over %s", d.like, ring.protocol)
			}
			want = ring.withCookie(other)
		}
		maps.Copy(want, d.instead)
		if len(mismatches(before, want)) == 0 {
			t.Errorf("%s: what %q allows is no difference", who, d.because.sentence)
		}
	}
	if lines := mismatches(ring.facts, want); len(lines) > 0 {
		t.Errorf("%s differs from Caddy's policy in a way that no promise covers:\n%s", who, strings.Join(lines, "\n"))
	}
}

func titleOf(scenario string, protocol clientProtocol) string {
	return scenario + "/" + string(protocol)
}

func (tr *trial) title() string { return titleOf(tr.scenario.name, tr.protocol) }

// withCookie returns a copy of Caddy's facts with the difference that all scenarios share, as sharedPromises
// describes it: a newcomer gets the ring's cookie with every response of a backend other than a server error.
func (tr *trial) withCookie(caddys facts) facts {
	want := maps.Clone(caddys)
	isFromPool := want["header "+fromBackend] != "" && !strings.HasSuffix(want["runs"], "spare")
	if tr.contender == newcomer && isFromPool && !strings.HasPrefix(want["status"], "5") {
		maps.Copy(want, privateCookie)
	}
	return want
}

// mismatches returns a line for each fact that differs.
func mismatches(got, want facts) (lines []string) {
	names := maps.Clone(got)
	maps.Copy(names, want)
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if got[name] != want[name] {
			lines = append(lines, fmt.Sprintf("%s is %.400q, want %.400q", name, got[name], want[name]))
		}
	}
	return lines
}
