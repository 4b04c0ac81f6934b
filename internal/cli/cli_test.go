package cli

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

func printed(t *testing.T, write func(*terminal)) string {
	t.Helper()
	var text strings.Builder
	out := newTerminal(&text, &text)
	if write(out); out.Flush() != nil {
		t.Fatal("the flush failed")
	}
	return text.String()
}

func TestTablesDropEmptyColumnsAndEscapeControls(t *testing.T) {
	got := printed(t, func(out *terminal) { out.table([][]string{{"A", "NONE", "C"}, {"long\x1b", "", "1"}, {"x", "", ""}}) })
	if want := "A         C\nlong\\x1b  1\nx\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if got := printed(t, func(out *terminal) { _ = printJSON(out, "\u009bé") }); got != "\"\\u009bé\"\n" {
		t.Error(got)
	}
}

func TestKeysAreReadAsPeopleSaveThem(t *testing.T) {
	var keys []string
	if err := readKeys(strings.NewReader("\ufeff a b \r\n\r\n\tc"), func(key string) { keys = append(keys, key) }); err != nil || !slices.Equal(keys, []string{"a b", "c"}) {
		t.Errorf("%q, %v", keys, err)
	}
	for text, want := range map[string]string{"\n": "no key", "a\nb\rc": "line 2 holds", "a\x00": "NUL"} {
		if err := readKeys(strings.NewReader(text), func(string) {}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

func TestRingsAreFoundInTheOrderThatNamesThem(t *testing.T) {
	proxy := func(id string) string {
		return `{"handle": [{"handler": "reverse_proxy", "load_balancing": {"selection_policy":
			{"policy": "header", "field": "x", "fallback": {"policy": "consistent_ring", "id": "` + id + `"}}}}]}`
	}
	config := `{"apps": {"http": {"servers": {"srv1": {"routes": [` + proxy("e") + `]}, "srv0": {"errors": {"routes": [` + proxy("d") + `]},
		"named_routes": {"one": ` + proxy("b") + `, "two": ` + proxy("a") + `}, "routes": [` + proxy("z") + `]}}}}}`
	rings, stock, err := findRings([]byte(config), func(policy json.RawMessage, _ *reverseproxy.Handler) (cluster.Definition, error) {
		return cluster.Definition{Signature: string(policy[7:8])}, nil
	})
	order := ""
	for _, side := range rings {
		order += side.Signature
	}
	if err != nil || order != "zdabe" || rings[4].Name != "ring-5" || len(stock) != 5 || stock[0].Key[0] != "header X" {
		t.Errorf("found %s and %+v, %v", order, stock, err)
	}
}

func TestWaitEndsOnlyWhenNothingIsLeft(t *testing.T) {
	for want, answers := range map[string][]report.Drain{
		"": {
			{Drained: true, InFlight: 1}, {Drained: true, Pins: 2}, {Drained: true}, {Drained: true, Unconfirmed: "no word"}, {Drained: true}, {Drained: true},
		},
		"undrained meanwhile": {{}},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(answers[0])
			answers = answers[1:]
		}))
		var err error
		progress := printed(t, func(out *terminal) {
			_, err = awaitIdle(&common{address: server.Listener.Addr().String()}, out, report.Drain{}, time.Minute)
		})
		if server.Close(); len(answers) > 0 || (err == nil) != (want == "") || err == nil && !strings.Contains(progress, "1 in flight; times out in") {
			t.Errorf("%d answers are left after %v, with %q", len(answers), err, progress)
		}
	}
}

func TestWaitOutlastsACaddyThatHasNotStartedItsConfigYet(t *testing.T) {
	var asked atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if asked.Add(1) == 1 {
			w.WriteHeader(http.StatusNotFound)
			_ = json.NewEncoder(w).Encode(caddy.APIError{Message: cluster.ErrNoRing.Error()})
			return
		}
		_ = json.NewEncoder(w).Encode(report.Drain{Drained: true})
	}))
	defer server.Close()
	printed(t, func(out *terminal) {
		if _, err := awaitIdle(&common{address: server.Listener.Addr().String()}, out, report.Drain{Drained: true}, time.Minute); err != nil {
			t.Error(err)
		}
	})
}

func TestDrainSendsItsFlags(t *testing.T) {
	var sent admin.DrainRequest
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = json.NewDecoder(r.Body).Decode(&sent)
		_ = json.NewEncoder(w).Encode(report.Drain{Upstream: sent.Upstream, Drained: true})
	}))
	cmd := drainCommand(&common{address: server.Listener.Addr().String(), ring: "shop"})
	var output strings.Builder
	cmd.SetOut(&output)
	cmd.SetArgs([]string{" a:1 ", "--now"})
	err := cmd.Execute()
	if server.Close(); err != nil || !reflect.DeepEqual(sent, admin.DrainRequest{Ring: "shop", Upstream: "a:1", Now: true}) || !strings.Contains(output.String(), " drained") {
		t.Errorf("sent %+v and printed %q, %v", sent, &output, err)
	}
}
