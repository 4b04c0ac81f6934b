package integration

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/plan"
)

type planOutput struct {
	Moves   []struct{ Key, From, To string }
	Rings   []plan.Plan
	Skipped []string
}

func (p *proxy) plan(args ...string) planOutput {
	p.t.Helper()
	return decode[planOutput](p.t, p.ring(append([]string{"plan", "--json"}, args...)...))
}

func keyLines(keys int) (lines string) {
	for i := range keys {
		lines += keyName(i) + "\n"
	}
	return lines
}

// wantPredicted checks that a plan's moves turn one placement into the other.
func wantPredicted(t *testing.T, output planOutput, before, after placement, dial func(string) string) {
	t.Helper()
	var want []struct{ Key, From, To string }
	for i := range before {
		if before[i] != after[i] {
			want = append(want, struct{ Key, From, To string }{keyName(i), dial(before[i]), dial(after[i])})
		}
	}
	if counts := output.Rings[0].Keys; !slices.Equal(output.Moves, want) || counts.Moved != len(want) || counts.Total != len(before) {
		t.Fatalf("predicted %d moves with %+v, and %d happened", len(output.Moves), counts, len(want))
	}
}

func asListed(address string) string { return address }

func TestPlanPredictsWhatAReloadMoves(t *testing.T) {
	t.Parallel()
	a := startPool(t, 6).addresses
	p := startProxy(t, "reverse_proxy "+strings.Join(a[:4], " ")+" {\nlb_policy header X-Key\n}")
	keys, before := p.file("keys.txt", keyLines(400)), p.place(400)
	for i, c := range []struct {
		site           string
		moves, sampled bool
	}{
		{ringOf(a[:4], "layout caddy", ""), false, true},
		{ringOf(a[:4], "", ""), true, true},
		{ringOf(a[:5], "", ""), true, false},
		{ringOf(a[1:], "weight "+a[2]+" 2\nvnodes 500", ""), true, false},
		{ringOf(a[1:], "layout haproxy", ""), true, true},
		{ringOf(a[2:], "layout haproxy", ""), true, false},
	} {
		if i == 2 {
			p.ring("drain", a[1])
			before = p.place(400)
		}
		output := p.plan("--config", p.configFile("next", c.site), "--keys", keys)
		p.reload(c.site)
		after := p.place(400)
		wantPredicted(t, output, before, after, asListed)
		made := output.Rings[0]
		if (made.Moved > 0) != c.moves || (made.Samples > 0) != c.sampled || made.To.Fingerprint != p.status().Fingerprint ||
			math.Abs(made.Moved-float64(len(output.Moves))/400) > 0.1 {
			t.Errorf("step %d: %+v with %d moves", i, made, len(output.Moves))
		}
		before = after
	}
}

func TestPlanOfALiveDynamicPool(t *testing.T) {
	t.Parallel()
	a, names := startPool(t, 5).addresses, startResolver(t)
	names.set("app.test", a[:4]...)
	p := startProxy(t, names.ringOf(names.srv("app.test"), "", ""))
	wantIn(t, p.refusal("plan", "--remove", "x:1"), "no backend")
	before := p.place(300)
	// People leave out the final dot that DNS answers have.
	output := p.plan("--add", strings.Replace(target(a[4]), ".:", ":", 1), "--remove", strings.ToUpper(target(a[0])), "--keys", p.file("keys.txt", keyLines(300)))
	names.set("app.test", a[1:]...)
	p.awaitMembers(a[1:]...)
	wantPredicted(t, output, before, p.place(300), target)
}

func TestPlanBetweenFilesNeedsNoCaddyAndProvisionsNothing(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	unopenable := "log {\noutput file /dev/null/impossible.log\n}\n"
	old := p.configFile("old", ringOf([]string{"a:1-10"}, "", ""))
	next := p.configFile("new", unopenable+ringOf([]string{"a:1-11"}, "", ""))
	made := p.plan("--from", old, "--config", next).Rings[0]
	if math.Abs(made.Moved-1.0/11) > 0.01 || math.Abs(made.Least-made.Moved) > 1e-12 || math.Abs(made.Modulo-10.0/11) > 1e-12 || len(made.Flows) != 10 {
		t.Errorf("%+v", made)
	}
	if edited := p.plan("--from", old, "--add", "http://a:11").Rings[0]; edited.To.Fingerprint != made.To.Fingerprint {
		t.Errorf("--add gave %+v", edited)
	}
	wantIn(t, p.ring("plan", "--from", old, "--config", next, "--html", "plan.html"), "(exact)", "90.91%", "a:11", "added")
	wantIn(t, p.read("plan.html"), "<svg", "90.91%", "What moves")
	wantIn(t, p.ring("plan", "--from", old, "--config", p.configFile("nginx", ringOf([]string{"a:1-10"}, "layout nginx\nkey path", ""))),
		"sampled", "native -> nginx", "The key source changes")

	named := p.configFile("named", ringOf([]string{"a:1", "b:1"}, "identity b:1 shard", ""))
	moved := p.plan("--from", named, "--config", p.configFile("moved", ringOf([]string{"a:1", "c:1"}, "identity c:1 shard", ""))).Rings[0]
	if moved.Moved != 0 || moved.Modulo != 0 || moved.Members[1].Change != "readdressed" {
		t.Errorf("%+v", moved)
	}
}

func TestPlanPairsSeveralRings(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	ringAt := func(path, upstreams, options string) string {
		return route(path, ringOf([]string{upstreams}, options, ""))
	}
	old := p.configFile("old", ringAt("/a", "a:1-3", "")+ringAt("/b", "b:1-3", "")+ringAt("/c", "c:1-3", "name gone"))
	next := p.configFile("new", ringAt("/a", "b:1-3", "")+ringAt("/b", "a:1-4", "")+ringAt("/d", "d:1-3", "name fresh"))
	output := p.plan("--from", old, "--config", next)
	if len(output.Rings) != 2 || output.Rings[0].Moved != 0 || math.Abs(output.Rings[1].Moved-0.25) > 0.03 || len(output.Skipped) != 2 {
		t.Fatalf("%+v", output)
	}
	wantIn(t, strings.Join(output.Skipped, "\n"), `"fresh" is new`, `"gone" is not in the new config`)
}

func TestKeyFilesAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	args := []string{"ring", "plan", "--from", p.configFile("old", ringOf([]string{"a:1-3"}, "", "")), "--remove", "a:1", "--keys", "-"}
	clean := keyLines(40)
	want, _, err := p.try(clean, args...)
	must(t, err)
	wantIn(t, want, "of 40 move", "user-")
	for name, text := range map[string]string{
		"CRLF and a BOM":    "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"spaces and blanks": strings.ReplaceAll(clean, "\n", " \n\n\t"),
		"no final newline":  strings.TrimSpace(clean),
		"UTF-16":            "\xff\xfe" + strings.Join(strings.Split(clean, ""), "\x00") + "\x00",
	} {
		if got, stderr, _ := p.try(text, args...); got != want {
			t.Errorf("%s gave:\n%s%s", name, got, stderr)
		}
	}
}

func TestPlanWarnsThatIPHashIsNotClientIP(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	site := func(policy string) string { return "reverse_proxy a:1-3 {\nlb_policy " + policy + "\n}" }
	next := p.configFile("new", site("consistent_ring client_ip {\nlayout caddy\n}"))
	for policy, warns := range map[string]bool{"ip_hash": true, "client_ip_hash": false} {
		if text := p.ring("plan", "--from", p.configFile("old", site(policy)), "--config", next); strings.Contains(text, "The key source changes") != warns {
			t.Errorf("from %s:\n%s", policy, text)
		}
	}
}

func TestPlanWithKeysStillReportsARingThatGoes(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	kept := ringOf([]string{"a:1-3"}, "name kept", "")
	old := p.configFile("old", route("/gone", ringOf([]string{"b:1-3"}, "name gone", ""))+kept)
	output := p.plan("--from", old, "--config", p.configFile("new", kept), "--keys", p.file("keys.txt", keyLines(3)))
	wantIn(t, strings.Join(output.Skipped, "\n"), `"gone" is not in the new config`)
}
