package llm

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Send implements proxy.Sender.
func (r *request) Send(sent *http.Request, next func(*http.Request) proxy.Outcome) proxy.Outcome {
	o := next(sent)
	switch {
	case isRefusedConnection(o):
		return r.refusedBy(o)
	case o.Err == nil && r.call.Repeatable && r.exchange.Ring.LatencyLimit == 0:
		// With unhealthy_latency, this wait would count against the server.
		return awaitFirstByte(o.Response)
	}
	return o
}

// refusedBy forgets the prompts of a server that takes no connections. If other servers lack the model, the error becomes a 503.
func (r *request) refusedBy(o proxy.Outcome) proxy.Outcome {
	t := r.exchange.Try
	if t.Member != ring.None {
		poolOf(t.Pool).servers[t.Member].Forget()
	}
	if t.Closed != nil {
		o.ForClient = unavailable("all servers with the model are away", o.Err)
	}
	return o
}

// awaitFirstByte holds a response back until its body begins, so that the call can still be sent again if it breaks off before that.
func awaitFirstByte(response *http.Response) proxy.Outcome {
	if response.StatusCode != http.StatusOK || response.ContentLength == 0 {
		return proxy.Outcome{Response: response}
	}
	buffered := bufio.NewReader(response.Body)
	if _, err := buffered.Peek(1); err != nil && !errors.Is(err, io.EOF) {
		_ = response.Body.Close()
		return proxy.Outcome{Err: fmt.Errorf("the response ended before its first byte: %w", err), IsOwn: true, TimedOut: proxy.IsTimeout(err)}
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{buffered, response.Body}
	return proxy.Outcome{Response: response}
}
