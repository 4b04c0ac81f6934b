package consistentring_test

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"sync"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	consistentring "github.com/caddyconsistentring/caddy-consistent-ring"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// settleTime is how long requests may go on after a test, such as those that the ring sends by itself.
const settleTime = 2 * time.Minute

// seen has the rings and upstreams of all configs of a world, so that a reload or a restart hides no leak.
type seen struct {
	rings []*cluster.Cluster
	// hosts has Caddy's counts, with their addresses.
	hosts map[*reverseproxy.Host]string
}

func (s *seen) add(running *reverseproxy.Handler) {
	for _, ring := range cluster.Process.Live() {
		if !slices.Contains(s.rings, ring) {
			s.rings = append(s.rings, ring)
		}
	}
	if s.hosts == nil {
		s.hosts = map[*reverseproxy.Host]string{}
	}
	for _, upstream := range running.Upstreams {
		s.hosts[upstream.Host] = upstream.Dial
	}
}

// track counts a response's body as open until it is closed. That of a socket stays writable.
func (a *app) track(content io.ReadCloser) io.ReadCloser {
	a.openBodies.Add(1)
	tracked := trackedBody{content, sync.OnceFunc(func() { a.openBodies.Add(-1) })}
	if writer, isSocket := content.(io.Writer); isSocket {
		return &trackedSocket{tracked, writer}
	}
	return &tracked
}

type trackedBody struct {
	io.ReadCloser
	closed func()
}

func (b *trackedBody) Close() error {
	b.closed()
	return b.ReadCloser.Close()
}

type trackedSocket struct {
	trackedBody
	io.Writer
}

// checkNothingIsLeft fails the test unless its requests have given back all that they took.
// A goroutine that is left fails it too, since virtual time cannot end before that has.
func (w *world) checkNothingIsLeft() {
	deadline := time.Now().Add(settleTime)
	synctest.Wait()
	for len(w.leftovers()) > 0 && time.Now().Before(deadline) {
		time.Sleep(time.Second)
	}
	for _, leftover := range w.leftovers() {
		w.t.Errorf("left behind: %s", leftover)
	}
	w.checkPinsLapse()
}

// leftovers describes each count that is not zero.
type leftovers []string

func (l *leftovers) note(where, what string, count int) {
	if count != 0 {
		*l = append(*l, fmt.Sprintf("%s has %d %s", where, count, what))
	}
}

func (w *world) leftovers() (found leftovers) {
	found.note("the process", "bytes of bodies in memory", int(body.MemoryUsed()))
	for _, a := range w.apps {
		found.note(a.address, "responses that were not closed", int(a.openBodies.Load()))
	}
	for host, address := range w.seen.hosts {
		found.note(address, "requests in Caddy's count", host.NumRequests())
	}
	for _, ring := range w.seen.rings {
		for _, pool := range ring.Readings().Pools {
			found.notePool("ring "+ring.Name(), pool)
		}
	}
	return found
}

func (l *leftovers) notePool(ring string, pool report.Pool) {
	for _, m := range pool.Members {
		l.note(m.Upstream, "requests in flight", m.InFlight)
		l.note(m.Upstream, "streams", m.Streams)
		l.note(m.Upstream, "requests that wait for it", m.Waiting)
		if m.Prompts != nil {
			l.note(m.Upstream, "slots taken", m.Prompts.Running)
			l.note(m.Upstream, "bytes of prompts to read", int(m.Prompts.Queued))
		}
	}
	for _, m := range pool.Lingering {
		l.note(m.Upstream, "requests in flight", m.InFlight)
	}
	for _, key := range pool.HotKeys {
		l.note("hot key "+key.KeyHash, "requests in flight", key.InFlight)
	}
	if pool.Queue != nil {
		l.note(ring, "prompts that wait for a slot", pool.Queue.Waiting)
		l.note(ring, "clients in its queue's count", pool.Queue.Clients)
	}
}

// checkPinsLapse finds the pins that a request still holds, since those outlast their idle time.
// It shortens that time by a reload, because a day takes long even in virtual time.
func (w *world) checkPinsLapse() {
	pinned := slices.DeleteFunc(cluster.Process.Live(), func(ring *cluster.Cluster) bool {
		return ring.Readings().Pins == nil
	})
	if len(pinned) == 0 {
		return
	}
	w.pinIdle = time.Second
	w.reload()
	// Pins are swept once in a second.
	time.Sleep(w.pinIdle + 2*time.Second)
	for _, ring := range pinned {
		pins := ring.Readings().Pins
		if pins.Idle != w.pinIdle.Seconds() {
			w.t.Errorf("the reload has not shortened the idle time of ring %s", ring.Name())
		} else if pins.Live > 0 {
			w.t.Errorf("left behind: ring %s has %d pins that do not lapse", ring.Name(), pins.Live)
		}
	}
}

// withPinIdle sets the idle time in a policy and its fallbacks, where they have pins.
func (w *world) withPinIdle(policy json.RawMessage) json.RawMessage {
	var fields map[string]json.RawMessage
	w.decode(policy, &fields)
	if fields["fallback"] != nil {
		fields["fallback"] = w.withPinIdle(fields["fallback"])
	}
	var sources []consistentring.KeySource
	if string(fields["policy"]) == `"consistent_ring"` && fields["key"] != nil {
		w.decode(fields["key"], &sources)
	}
	var pin consistentring.Pin
	if fields["pin"] != nil {
		w.decode(fields["pin"], &pin)
	}
	if fields["pin"] != nil || slices.ContainsFunc(sources, impliesPins) {
		pin.Idle = caddy.Duration(w.pinIdle)
		fields["pin"] = caddyconfig.JSON(pin, nil)
	}
	return caddyconfig.JSON(fields, nil)
}

func impliesPins(key consistentring.KeySource) bool {
	return slices.Contains([]string{"browser", "socketio", "signalr", "mcp", "tus", "responses"}, key.Source)
}

func (w *world) decode(text json.RawMessage, into any) {
	if err := json.Unmarshal(text, into); err != nil {
		w.t.Fatal(err)
	}
}
