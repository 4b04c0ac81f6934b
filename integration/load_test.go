package integration

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/balance"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func TestIdleSocketsMoveNobody(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	a := backends.addresses
	p := startProxy(t, "@rooms header X-Via rooms\nhandle @rooms {\n"+ringOf(a, "name rooms\nbalance_factor off", "")+"}\n"+
		"@other header X-Via other\nhandle @other {\nreverse_proxy "+a[0]+"\n}\nhandle {\n"+ringOf(a, "name users", "")+"}")
	before := p.place(300)
	key := before.keyOf(a[0])
	for range 16 {
		p.socket(key)
	}
	for range 20 {
		p.socket(key, "X-Via: rooms")
	}
	for range 5 {
		p.socket(key, "X-Via: other")
	}
	events, err := rig.OpenStream(p.Site, "X-Key: "+key, "X-Via: rooms", "Accept: Text/Event-Stream")
	must(t, err)
	wantSame(t, before, p.place(300))
	if m := memberOf(p.statuses()[1], a[0]); m.Streams != 37 || m.InFlight < 42 {
		t.Errorf("%+v", m)
	}
	events.Close()
	eventually(t, "the stream's end is counted", func() bool {
		return strings.Contains(p.metrics(), fmt.Sprintf(`member_streams{ring="users",upstream=%q} 36`, a[0]))
	})
}

//nolint:staticcheck // net/http's own client refuses the :protocol header of an extended CONNECT.
func TestAWebSocketOverHTTP2IsAStream(t *testing.T) {
	t.Parallel()
	p := newProxy(t)
	p.Env = []string{"GODEBUG=http2xconnect=1"}
	p.start(ringOf(startPool(t, 1).addresses, "", ""))
	client := &http2.Transport{AllowHTTP: true, DialTLSContext: func(_ context.Context, network, address string, _ *tls.Config) (net.Conn, error) {
		return net.Dial(network, address)
	}}
	defer client.CloseIdleConnections()
	body, hangUp := io.Pipe()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodConnect, "http://"+p.Site+"/stream", body)
	must(t, err)
	request.Header = http.Header{":protocol": {"websocket"}, "X-Key": {"k"}}
	response, err := client.RoundTrip(request)
	must(t, err)
	if streams := p.status().Members[0].Streams; response.StatusCode != http.StatusOK || streams != 1 {
		t.Errorf("status %d with %d streams", response.StatusCode, streams)
	}
	must(t, errors.Join(hangUp.Close(), response.Body.Close()))
	eventually(t, "its end is counted", func() bool { return p.status().Members[0].Streams == 0 })
}

func TestARestartedMemberGetsOnlyItsOwnKeys(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 3)
	p := startProxy(t, ringOf(backends.addresses, "", ""))
	before := p.place(1000)
	// The sockets end up where they would after they have reconnected.
	backends.backends[0].Kill()
	for i := range 1000 {
		p.socket(keyName(i))
	}
	p.awaitLog(left, "unhealthy")
	must(t, backends.backends[0].Start())
	p.awaitLog(joined, "recovered")
	wantSame(t, before, p.place(1000))
}

func TestAMemberThatPausesIsHeldSlowAndGetsItsUsersBack(t *testing.T) {
	t.Parallel()
	backends := startPool(t, 5)
	a, paused := backends.addresses, backends.backends[0]
	// With probes, the member would be slow only for the few seconds until they find it silent.
	p := startProxy(t, ringOf(a, "probe off", ""))
	isOfPaused := func(e entry) bool { return e.Upstream == a[0] }
	before := p.place(300)
	for member, sockets := range []int{7, 5, 5, 4, 4} {
		for range sockets {
			p.socket(before.keyOf(a[member]))
		}
	}
	pause := make(chan struct{})
	paused.pause.Store(&pause)
	var open, spared atomic.Int32
	eventually(t, "the member is held slow, and its users go elsewhere", func() bool {
		for range 20 {
			key := int(open.Add(1)) % len(before)
			go func() {
				if served := p.served("X-Key", keyName(key)); before[key] == a[0] && slices.Contains(a[1:], served) {
					spared.Add(1)
				}
			}()
		}
		return memberOf(p.status(), a[0]).Slow && spared.Load() > 20
	})
	p.awaitEntry("upstream is slow", "for the member", isOfPaused)
	wantIn(t, p.metrics(), fmt.Sprintf(`member_slow{ring="default",upstream=%q} 1`, a[0]), fmt.Sprintf(`member_delay_seconds{ring="default",upstream=%q}`, a[0]))
	wantIn(t, p.ring("status", "--html", "status.html"), "up, slow", "STREAMS", "DELAY")
	wantIn(t, p.read("status.html"), "up, slow", "Streams", "Delay")

	close(pause)
	p.awaitEntry("upstream is no longer slow", "for the member", isOfPaused)
	eventually(t, "all are back", func() bool { return slices.Equal(before, p.place(300)) })
}

func TestAPageOfTwentyRequestsStaysTogether(t *testing.T) {
	t.Parallel()
	p := startProxy(t, ringOf(startPool(t, 3).addresses, "", ""))
	served := make(placement, 200)
	for page := range slices.Chunk(served, 20) {
		start := time.Now()
		atOnce(len(page), func(i int) { page[i] = p.served("X-Key", "reader", "X-Work", "30ms") })
		eventually(t, "the key is at rest", func() bool {
			return !slices.ContainsFunc(p.status().HotKeys, func(k report.HotKey) bool { return k.InFlight > 0 })
		})
		// Two rounds of the watcher, where a reader takes seconds. A page that the machine has held up needs longer to cool.
		time.Sleep(max(2*balance.Round, time.Since(start)))
	}
	if len(served.counts()) != 1 {
		t.Errorf("served by %v", served.counts())
	}
}

func TestKeylessRequestsFollowWeightsUnlessAFallbackIsGiven(t *testing.T) {
	t.Parallel()
	a := startPool(t, 5).addresses
	weights := fmt.Sprintf("weight %s 0.03\nweight %s 0\n", a[3], a[4])
	p := startProxy(t, route("/random", ringOf(a, weights+"fallback random", ""))+ringOf(a, weights, ""))
	var byDefault, random placement
	for range 600 {
		byDefault, random = append(byDefault, p.where("/")), append(random, p.where("/random"))
	}
	if counts := byDefault.counts(); counts[a[3]] > 25 || counts[a[4]] > 0 || counts[a[0]] < 130 || random.counts()[a[4]] < 60 {
		t.Errorf("by default %v, at random %v", counts, random.counts())
	}
}

func TestBackupsServeOnlyWhenNoOtherCan(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"native", "caddy", "nginx", "haproxy", "varnish", "dynamic"} {
		t.Run(layout, func(t *testing.T) {
			t.Parallel()
			backends, names := startPool(t, 4), startResolver(t)
			a, dial := backends.addresses, asListed
			site := func(upstreams []string, options string) string {
				return ringOf(upstreams, options+"\nlayout "+layout, "lb_retries 3")
			}
			if layout == "dynamic" {
				dial, site = target, func(upstreams []string, options string) string {
					return names.ringOf(names.srv("app.test"), options, "lb_retries 3")
				}
			}
			names.set("app.test", a[2:]...)
			p := startProxy(t, site(a[2:], ""))
			before, next := p.place(100), site(a, "backup "+dial(a[0])+" "+dial(a[1]))
			if made := p.plan("--config", p.configFile("next", next)).Rings[0]; made.Moved != 0 {
				t.Errorf("%+v", made)
			}
			p.reload(next)
			names.set("app.test", a...)
			eventually(t, "the backups are listed", func() bool { return p.place(1) != nil && len(p.status().Members) == 4 })
			wantSame(t, before, p.place(100))
			for range 60 {
				p.hold(backends, "busy")
			}
			if held := backends.backends[0].held.Load() + backends.backends[1].held.Load(); held > 0 || slices.Contains(a[:2], p.where("/")) {
				t.Errorf("the backups hold %d requests, or took a keyless one", held)
			}
			backends.release()

			p.ring("drain", dial(a[2]))
			backends.backends[3].Kill()
			standby := p.place(100)
			if wantSame(t, standby, p.place(100)); standby.counts()[a[0]]+standby.counts()[a[1]] != 100 || len(standby.counts()) != 2 {
				t.Errorf("served by %v", standby.counts())
			}
			p.awaitLog(reassigned, "backup")
			p.ring("drain", dial(a[3]))
			status := p.status()
			if first, second := memberOf(status, dial(a[0])), memberOf(status, dial(a[1])); !first.Backup || math.Abs(first.Share+second.Share-1) > 1e-9 {
				t.Errorf("%+v", status.Members)
			}
			p.ring("status", "--html", "status.html")
			wantIn(t, p.read("status.html"), `remark">backup`)
		})
	}
}
