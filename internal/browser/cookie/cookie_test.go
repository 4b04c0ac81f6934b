package cookie

import (
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
)

func browserWith(secret string) *Browser {
	return NewBrowser(Options{Name: "ring", DefaultName: true}, secret, time.Hour)
}

// backendsIn returns the backends that a Cookie header names with a right signature.
func backendsIn(b *Browser, line string) (backends []string) {
	for _, c := range b.Read(nil, http.Header{"Cookie": {line}}, "example.com", time.Now()) {
		if !c.Date.IsZero() {
			backends = append(backends, c.Backend)
		}
	}
	return backends
}

func isANewcomersUnlessGenuine(t *testing.T, b *Browser, genuine, value string) {
	if backendsIn(b, "ring="+value) != nil && !strings.Contains(value, genuine) {
		t.Fatalf("%q passes", value)
	}
}

func TestAForgedCutOrHugeCookieIsANewcomers(t *testing.T) {
	b, random := browserWith("s3cret"), rand.New(rand.NewPCG(1, 1))
	genuine := b.value(NewID(), "a:1", time.Now())
	isANewcomersUnlessGenuine(t, b, genuine, browserWith("").value(NewID(), "a:1", time.Now()))
	isANewcomersUnlessGenuine(t, b, genuine, strings.Repeat("1.", 1<<20))
	isANewcomersUnlessGenuine(t, b, genuine, b.value(NewID(), "a:1", time.Now().Add(time.Hour)))
	for range 5000 {
		at := random.IntN(len(genuine))
		isANewcomersUnlessGenuine(t, b, genuine, genuine[:at]+string(rune(random.IntN(128)))+genuine[at+1:])
		isANewcomersUnlessGenuine(t, b, genuine, genuine[:at])
	}
	if backendsIn(b, "ring="+genuine) == nil {
		t.Error("the genuine one does not pass")
	}
}

func FuzzAnyCookie(f *testing.F) {
	b := browserWith("s3cret")
	genuine := b.value("AAAAAAAAAAAAAAAA", "a:1", time.Unix(1, 0))
	f.Add(genuine)
	f.Fuzz(func(t *testing.T, value string) { isANewcomersUnlessGenuine(t, b, genuine, value) })
}

// The fixture comes from a separate implementation of the documented format, and must never be written again. A bubble's clock begins when it was set.
func TestCookieFormat1StillOpens(t *testing.T) {
	fixture, err := os.ReadFile("testdata/cookies-format1.tsv")
	if err != nil {
		t.Fatal(err)
	}
	bubble.Test(t, func(t *testing.T) {
		for line := range strings.Lines(string(fixture)) {
			fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
			b := browserWith(fields[0])
			c := b.Read(nil, http.Header{"Cookie": {"a=b; ring=junk; ring=" + fields[2]}}, "", time.Now())[0]
			if c.Backend != b.BackendField(fields[1]) && c.Backend != b.CaddysValue(fields[1]) {
				t.Errorf("%q is not followed", line)
			}
		}
	})
}

func TestTheNewestCookieOfTheRingsOwnNameComesFirst(t *testing.T) {
	b := browserWith("")
	aged := func(backend string, age time.Duration) string { return b.value(NewID(), backend, time.Now().Add(-age)) }
	line := "ring_other=" + aged("c", 0) + "; ring=" + aged("b", 1000*time.Hour) + "; ring=" + aged("a", time.Minute)
	if got := backendsIn(b, line); !slices.Equal(got, []string{b.BackendField("a"), b.BackendField("b"), b.BackendField("c")}) {
		t.Error(got)
	}
	if got := backendsIn(b, strings.Repeat("other="+aged("c", 0)+";", 100)+"ring="+aged("a", 0)); len(got) > 2*mostCookies || got[0] != b.BackendField("a") {
		t.Error(got)
	}
}

func TestRemoveLeavesAllOtherCookiesAsTheyWere(t *testing.T) {
	for lines, want := range map[string]string{
		"ring=1": "", `a="x y";ring=1; b=2`: `a="x y"; b=2`, "ring=1; ring=2; ring_b=3": "ring_b=3", "a=1|ring=1|attrs_ring=secure; b": "a=1|b",
	} {
		header := http.Header{"Cookie": strings.Split(lines, "|")}
		Remove(header, "ring")
		if got, has := header["Cookie"]; strings.Join(got, "|") != want || has != (want != "") {
			t.Errorf("%s leaves %q", lines, got)
		}
	}
}

func TestOnlyALifetimeForSharedCachesCounts(t *testing.T) {
	tomorrow := "Expires: " + time.Now().Add(24*time.Hour).UTC().Format(http.TimeFormat)
	for lines, want := range map[string]bool{
		"Cache-Control: public, max-age=60": true, "Cache-Control: MAX-AGE=60": true, "Cache-Control: max-age=0, s-maxage=5": true, tomorrow: true,
		"Cache-Control: no-store|Cdn-Cache-Control: max-age=5": true, `Cache-Control: private="X-A", max-age=5`: true,
		"Cache-Control: public": false, "Cache-Control: max-age=60, s-maxage=0": false, "Cache-Control: private, max-age=60": false,
		"Cache-Control: max-age=0|" + tomorrow: false, "Expires: 0": false, "X-Accel-Expires: 60": true, "Cache-Control: no-cache, max-age=60": false,
	} {
		header := http.Header{}
		for line := range strings.SplitSeq(lines, "|") {
			field, value, _ := strings.Cut(line, ": ")
			header.Add(field, value)
		}
		if IsShared(header, time.Now()) != want {
			t.Errorf("%s: want %v", lines, want)
		}
		MakePrivate(header)
		if IsShared(header, time.Now()) {
			t.Errorf("%s is still shared as %v", lines, header)
		}
	}
}
