package integration

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"go.uber.org/zap"
)

// Caddy ships neither a circuit breaker nor an event handler.
func init() {
	caddy.RegisterModule(fileBreaker{})
	caddy.RegisterModule(eventLogger{})
}

// fileBreaker is open while a file named "tripped" is in Caddy's folder.
type fileBreaker struct{}

func (fileBreaker) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.circuit_breakers.file", New: func() caddy.Module { return new(fileBreaker) }}
}

func (fileBreaker) OK() bool {
	_, err := os.Stat("tripped")
	return err != nil
}

func (fileBreaker) RecordMetric(int, time.Duration) {}

type eventLogger struct{}

func (eventLogger) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "events.handlers.log", New: func() caddy.Module { return new(eventLogger) }}
}

func (eventLogger) UnmarshalCaddyfile(*caddyfile.Dispenser) error { return nil }

func (eventLogger) Handle(_ context.Context, e caddy.Event) error {
	fields := []zap.Field{zap.String("event", e.Name())}
	for _, name := range []string{"ring", "upstream", "reason"} {
		fields = append(fields, zap.String(name, fmt.Sprint(e.Data[name])))
	}
	caddy.Log().Info("event seen", fields...)
	return nil
}
