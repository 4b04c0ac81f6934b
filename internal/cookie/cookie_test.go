package cookie

import (
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func isANewcomersUnlessGenuine(t *testing.T, b *Browser, genuine, value string) {
	if c := b.Read(http.Header{"Cookie": {"ring=" + value}}, time.Now()); !c.Date.IsZero() && !strings.Contains(value, genuine) {
		t.Fatalf("%q passes", value)
	}
}

func TestAForgedCutOrHugeCookieIsANewcomers(t *testing.T) {
	b, random := NewBrowser("ring", "s3cret", time.Hour), rand.New(rand.NewPCG(1, 1))
	genuine := b.value(Newcomer().ID, "a:1", time.Now())
	isANewcomersUnlessGenuine(t, b, genuine, NewBrowser("ring", "", time.Hour).value(Newcomer().ID, "a:1", time.Now()))
	isANewcomersUnlessGenuine(t, b, genuine, strings.Repeat("1.", 1<<20))
	for range 5000 {
		at := random.IntN(len(genuine))
		isANewcomersUnlessGenuine(t, b, genuine, genuine[:at]+string(rune(random.IntN(128)))+genuine[at+1:])
		isANewcomersUnlessGenuine(t, b, genuine, genuine[:at])
	}
	if b.Read(http.Header{"Cookie": {"ring=" + genuine}}, time.Now()).Date.IsZero() {
		t.Error("the genuine one does not pass")
	}
}

func FuzzAnyCookie(f *testing.F) {
	b := NewBrowser("ring", "s3cret", time.Hour)
	f.Add(b.value("AAAAAAAAAAAAAAAA", "a:1", time.Unix(0, 0)))
	f.Fuzz(func(t *testing.T, value string) { isANewcomersUnlessGenuine(t, b, "no cookie", value) })
}

// The fixture comes from a separate implementation of the documented format, and must never be written again. A bubble's clock begins when it was set.
func TestCookieFormat1StillOpens(t *testing.T) {
	fixture, err := os.ReadFile("testdata/cookies-format1.tsv")
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		for line := range strings.Lines(string(fixture)) {
			fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
			b := NewBrowser("ring", fields[0], 24*time.Hour)
			c := b.Read(http.Header{"Cookie": {"a=b; ring=junk; ring=" + fields[2]}}, time.Now())
			if c.Backend != b.BackendField(fields[1]) && c.Backend != b.CaddysValue(fields[1]) {
				t.Errorf("%q is not followed", line)
			}
		}
	})
}
