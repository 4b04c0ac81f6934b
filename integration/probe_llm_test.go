package integration

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// A llama-server under a burst can be silent for seconds, though it is well. Even an ejection must then fail no call.
func TestRealLlamaServersUnderABurstFailNoCall(t *testing.T) {
	needApps(t)
	t.Parallel()
	servers, p := startLlamas(t, nil, nil)
	t.Log("with the prompt source:")
	p.burst()

	// A pinned client's calls do not wait in Caddy for a slot, and all reach one server.
	t.Log("with one pinned client:")
	p = startProxy(t, ringOf([]string{servers[0].Address, servers[1].Address}, "pin", ""))
	p.burst()
	if moved := p.status().Pins.Moved; moved > 0 {
		t.Errorf("%d pins have moved", moved)
	}
}

// burst keeps many calls open that are not streamed, for long enough that a verdict could come.
func (p *proxy) burst() {
	const form = `{"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "call %d"}]}`
	var calls atomic.Int32
	start := time.Now()
	atOnce(64, func(int) {
		for time.Since(start) < pastAnyVerdict {
			body := strings.NewReader(fmt.Sprintf(form, calls.Add(1)))
			request, _ := http.NewRequest(http.MethodPost, "http://"+p.Site+"/v1/chat/completions", body)
			request.Header.Set("Content-Type", "application/json")
			request.Header.Set("X-Key", "batch")
			if reply, err := rig.Fetch(p.client, request); err != nil || reply.Status != http.StatusOK {
				p.t.Errorf("a call got %d, %v: %.200s", reply.Status, err, reply.Body)
				return
			}
		}
	})
	logTime(p.t, start, fmt.Sprintf("%d calls ended, with %d ejections,", calls.Load(), len(p.logged(left))))
	for _, m := range p.status().Members {
		p.awaitVerdict(m.Upstream, noVerdict)
	}
}
