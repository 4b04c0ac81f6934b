package cluster

import (
	"context"
	"net"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
)

// transports has, for each kind of transport among the proxies of one ring, the function that gives its dialers.
type transports map[string]func(address string) backend.Dialer

// addTransport lets a ring reach its backends in the way of a further proxy too.
func (r *Revision) addTransport(d *Definition) {
	if d.Transport == r.Transport || d.Dialer == nil || r.Dialer == nil {
		return
	}
	if r.transports == nil {
		r.transports = transports{r.Transport: r.Dialer}
		r.Dialer = r.transports.dialer
	}
	r.transports[d.Transport] = d.Dialer
}

// dialer connects through any of the transports, so that one which cannot reach a backend keeps it from no other.
// It returns nil if one of them cannot check the port, since only that proxy's requests can show that the backend is back.
func (t transports) dialer(address string) backend.Dialer {
	var dialers []backend.Dialer
	for _, dialerOf := range t {
		dial := dialerOf(address)
		if dial == nil {
			return nil
		}
		dialers = append(dialers, dial)
	}
	return func(ctx context.Context) (net.Conn, error) { return dialFirst(ctx, dialers) }
}

// dialFirst runs all dialers at once, and returns the first connection, or else the last error.
func dialFirst(ctx context.Context, dialers []backend.Dialer) (net.Conn, error) {
	type result struct {
		conn net.Conn
		err  error
	}
	results, decided := make(chan result), make(chan struct{})
	defer close(decided)
	for _, dial := range dialers {
		go func() {
			conn, err := dial(ctx)
			select {
			case results <- result{conn, err}:
			case <-decided:
				if err == nil {
					_ = conn.Close()
				}
			}
		}()
	}
	var last result
	for range dialers {
		last = <-results
		if last.err == nil {
			break
		}
	}
	return last.conn, last.err
}
