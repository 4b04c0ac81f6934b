package caddyhost

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	_ "github.com/caddyserver/caddy/v2/modules/filestorage"
)

const discardLogs = `{"writer": {"output": "discard"}}`

// configContext returns the context of a config that has only the events app, and the default log that is given.
func configContext(t *testing.T, log string) caddy.Context {
	t.Helper()
	var config caddy.Config
	if err := json.Unmarshal([]byte(`{"logging": {"logs": {"default": `+log+`}}, "apps": {"events": {}}}`), &config); err != nil {
		t.Fatal(err)
	}
	base, err := caddy.ProvisionContext(&config)
	if err != nil {
		t.Fatal(err)
	}
	ctx, end := caddy.NewContext(base)
	t.Cleanup(end)
	return ctx
}

// spy is a handler that lets a test look around while a config is provisioned.
type spy struct {
	Label string `json:"label"`
}

var onSpyProvision func(ctx caddy.Context, label string)

func init() { caddy.RegisterModule(new(spy)) }

func (*spy) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.spy", New: func() caddy.Module { return new(spy) }}
}

func (s *spy) Provision(ctx caddy.Context) error {
	onSpyProvision(ctx, s.Label)
	return nil
}

func (*spy) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return next.ServeHTTP(w, r)
}

func spyRoutes(label string) string {
	return `[{"handle": [{"handler": "spy", "label": "` + label + `"}]}]`
}

// setSpy has look called for each spy. The test fails if there is none.
func setSpy(t *testing.T, look func(ctx caddy.Context, label string)) {
	hasLooked := false
	onSpyProvision = func(ctx caddy.Context, label string) {
		hasLooked = true
		look(ctx, label)
	}
	t.Cleanup(func() {
		if !hasLooked {
			t.Error("no spy was provisioned")
		}
	})
}

// configJSON returns a config with one server, whose members are given, and which listens nowhere.
func configJSON(t *testing.T, server string) []byte {
	// Caddy keeps the id of its instance there, whatever the storage.
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	return fmt.Appendf(nil, `{
		"admin": {"disabled": true, "config": {"persist": false}},
		"logging": {"logs": {"default": %s}},
		"storage": {"module": "file_system", "root": %q},
		"apps": {"tls": {"disable_storage_clean": true}, "http": {"servers": {"only": {%s}}}}
	}`, discardLogs, t.TempDir(), server)
}

// validate provisions and cleans up a config with such a server.
func validate(t *testing.T, server string, look func(ctx caddy.Context, label string)) {
	t.Helper()
	setSpy(t, look)
	var config caddy.Config
	if err := json.Unmarshal(configJSON(t, server), &config); err != nil {
		t.Fatal(err)
	}
	if err := caddy.Validate(&config); err != nil {
		t.Fatal(err)
	}
}

// eventLog is a handler of events that keeps them.
type eventLog []caddy.Event

func (l *eventLog) Handle(_ context.Context, event caddy.Event) error {
	*l = append(*l, event)
	return nil
}
