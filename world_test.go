package consistentring_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/bubble"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/selection"
)

// A world is Caddy's own reverse proxy, with its retries and health checks, on a network in memory and in virtual time.

const hold = 10 * time.Second

// These tests make much garbage on a small heap, and would spend a fifth of their time collecting it.
func init() { debug.SetGCPercent(800) }

// fault is what is wrong with an app. None of them loses a session.
type fault string

const (
	none fault = ""
	// refusing is a closed port, and closing a port proxy with nothing behind it.
	refusing fault = "refusing"
	closing  fault = "closing"
	// crashing listens for half of each second, and answers nothing.
	crashing fault = "crashing"
	// gateway is a dead app behind a server that answers 502, and buggy one that answers 500.
	gateway fault = "gateway"
	buggy   fault = "buggy"
	// frozen takes connections and requests, and answers them only once that is over.
	frozen fault = "frozen"
	// sick fails its health checks and serves.
	sick fault = "sick"
	// dropping lets every connection attempt run into dialTimeout, and outOfPorts is Caddy's own lack of ports towards the app.
	dropping   fault = "dropping"
	outOfPorts fault = "out of ports"
)

const dialTimeout = 3 * time.Second

// dialFault returns the error of a connection attempt that fails before it reaches the app.
func (a *app) dialFault() error {
	switch a.faultAt(time.Now()) {
	case dropping:
		time.Sleep(dialTimeout)
		return &net.OpError{Op: "dial", Net: "tcp", Err: os.ErrDeadlineExceeded}
	case outOfPorts:
		return &net.OpError{Op: "dial", Net: "tcp", Err: os.NewSyscallError("connect", syscall.EADDRNOTAVAIL)}
	}
	return nil
}

func (f fault) closesPort() bool { return f == refusing || f == closing || f == crashing }

type change struct {
	at    time.Time
	fault fault
}

type app struct {
	address string
	mu      sync.Mutex
	history []change
	// requests counts those that arrived, apart from health checks and from probes.
	requests, probes, connections atomic.Int32
	// lastDrop is when it has last dropped a request for /rude.
	lastDrop atomic.Pointer[time.Time]
	// lastLatePurge is when it has last got a purge whose client had its response already.
	lastLatePurge atomic.Pointer[time.Time]
	// firstHung is when the first client's request arrived in its present freeze, or nil.
	firstHung atomic.Pointer[time.Time]
	// openBodies counts its responses that the proxy has yet to close.
	openBodies atomic.Int32
	// handler, if it is set, answers in place of an app that has no fault.
	handler atomic.Pointer[http.HandlerFunc]
}

func (a *app) set(f fault) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.history = append(a.history, change{time.Now(), f})
	a.firstHung.Store(nil)
}

func (a *app) faultAt(t time.Time) fault {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, c := range slices.Backward(a.history) {
		if !c.at.After(t) {
			return c.fault
		}
	}
	return none
}

// suffer has a fault for a time, and returns at once.
func (a *app) suffer(f fault, d time.Duration) {
	a.set(f)
	time.AfterFunc(d, func() { a.set(none) })
}

// lifetime is how long a new connection stays open.
func (a *app) lifetime() (d time.Duration, accepted bool) {
	switch a.faultAt(time.Now()) {
	case refusing:
		return 0, false
	case closing:
		return 0, true
	case crashing:
		left := 500*time.Millisecond - time.Duration(time.Now().Nanosecond())
		return left, left > 0
	}
	return time.Hour, true
}

// network is a transport module.
type network struct{}

var apps sync.Map

func appAt(address string) *app {
	found, _ := apps.Load(address)
	return found.(*app)
}

func init() { caddy.RegisterModule(network{}) }

func (network) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.transport.memory", New: func() caddy.Module { return new(network) }}
}

var errRefused = errors.New("connection refused")

func (network) DialContext(_ context.Context, _, address string) (net.Conn, error) {
	a := appAt(address)
	a.connections.Add(1)
	if err := a.dialFault(); err != nil {
		return nil, err
	}
	lifetime, accepted := a.lifetime()
	if !accepted {
		return nil, errRefused
	}
	near, far := net.Pipe()
	time.AfterFunc(lifetime, func() { _ = far.Close() })
	return near, nil
}

func (network) RoundTrip(r *http.Request) (*http.Response, error) {
	a := appAt(r.URL.Host)
	response, err := a.respond(r)
	if err == nil && response.Body != http.NoBody {
		response.Body = a.track(response.Body)
	}
	return response, err
}

// respond drops every request for /rude, lacks /missing.js, and echoes on /socket.
// An app names itself in a header, and in the cookie sid if the request has none.
func (a *app) respond(r *http.Request) (*http.Response, error) {
	if r.Body != nil {
		defer func() { _ = r.Body.Close() }()
	}
	if err := a.dialFault(); err != nil {
		return nil, reverseproxy.NewDialError(err)
	}
	lifetime, accepted := a.lifetime()
	if !accepted {
		return nil, reverseproxy.NewDialError(errRefused)
	}
	f, isCheck := a.faultAt(time.Now()), r.URL.Path == "/health"
	if isProbe(r) {
		a.probes.Add(1)
	} else if !isCheck {
		a.requests.Add(1)
	}
	if f == frozen && !isCheck && !isProbe(r) {
		a.firstHung.CompareAndSwap(nil, new(time.Now()))
	}
	if f == frozen {
		if r.ContentLength > 0 {
			// The kernel takes a small body, though the app reads nothing.
			taken, _ := io.ReadAll(r.Body)
			r = r.WithContext(r.Context())
			r.Body = io.NopCloser(bytes.NewReader(taken))
		}
		if err := a.awaitThaw(r.Context()); err != nil {
			return nil, err
		}
		f = a.faultAt(time.Now())
	}
	if handler := a.handler.Load(); handler != nil && (f == none || f == sick && !isCheck) {
		return a.serve(*handler, r)
	}
	response := &http.Response{StatusCode: http.StatusOK, Proto: "HTTP/1.1", Header: http.Header{"App": {a.address}}, Body: http.NoBody}
	if r.Body != nil {
		sent, err := io.ReadAll(r.Body)
		if err != nil {
			return nil, err
		}
		response.Header.Set("Got", string(sent))
	}
	if f.closesPort() {
		time.Sleep(lifetime)
		return nil, io.EOF
	}
	time.Sleep(5 * time.Millisecond)
	switch {
	case r.URL.Path == "/rude":
		a.lastDrop.Store(new(time.Now()))
		return nil, io.EOF
	case f == gateway:
		response.StatusCode, response.Body = http.StatusBadGateway, io.NopCloser(strings.NewReader("the gateway's own page"))
	case f == buggy && !isCheck, f == sick && isCheck:
		response.StatusCode = http.StatusInternalServerError
	case r.URL.Path == "/missing.js":
		response.StatusCode = http.StatusNotFound
	case r.URL.Path == "/socket":
		upgradeToEcho(response)
	case !strings.Contains(r.Header.Get("Cookie"), "sid="):
		response.Header.Set("Set-Cookie", "sid="+a.address+"-"+rand.Text())
	}
	return response, nil
}

func isProbe(r *http.Request) bool { return r.UserAgent() == "caddy-consistent-ring" }

func (a *app) awaitThaw(ctx context.Context) error {
	for a.faultAt(time.Now()) == frozen {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
	return nil
}

func (a *app) handle(handler http.HandlerFunc) { a.handler.Store(&handler) }

// With these headers an app loses the connection before its response, or before that response's body.
const hangUp, breakOff = "Hang-Up", "Break-Off"

func (a *app) serve(handler http.HandlerFunc, r *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	recorder.Header().Set("App", a.address)
	handler(recorder, r)
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	response := recorder.Result()
	if response.Header.Get(hangUp) != "" {
		return nil, io.EOF
	}
	if response.Header.Get(breakOff) != "" {
		response.Body = io.NopCloser(iotest.ErrReader(io.ErrUnexpectedEOF))
	}
	return response, nil
}

// anyNetwork is a transport through which backends cannot be probed.
type anyNetwork struct{}

func init() { caddy.RegisterModule(anyNetwork{}) }

func (anyNetwork) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.transport.opaque", New: func() caddy.Module { return new(anyNetwork) }}
}

func (anyNetwork) RoundTrip(r *http.Request) (*http.Response, error) { return network{}.RoundTrip(r) }

type world struct {
	t       *testing.T
	apps    []*app
	config  string
	handler atomic.Pointer[reverseproxy.Handler]
	// readConfig, if it is set, is that of a second proxy, reader, which takes the GETs.
	readConfig string
	reader     atomic.Pointer[reverseproxy.Handler]
	stop       context.CancelFunc
	// seen has what is checked at the end of a test.
	seen seen
	// pinIdle, if it is set, replaces the idle time of every ring with pins.
	pinIdle time.Duration
}

// worlds gives each its own addresses, by which Caddy keeps health for the whole process.
var worlds atomic.Int32

// inWorld starts three apps behind a proxy. lines is the proxy's block, where APP0 to APP2 stand for the addresses.
// The test fails if its requests leave anything behind.
func inWorld(t *testing.T, lines string, test func(*testing.T, *world)) {
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	dataDir := caddy.AppDataDir()
	bubble.Test(t, func(t *testing.T) {
		w := newWorld(t, 3)
		w.config = "reverse_proxy APP0 APP1 APP2 {\n" + lines + "\n}"
		w.reload()
		defer func() {
			w.stop()
			// Probes and the connections' timers end by themselves.
			time.Sleep(2 * time.Hour)
			_ = os.RemoveAll(dataDir)
		}()
		test(t, w)
		w.checkNothingIsLeft()
	})
}

// newWorld returns a world with so many apps, and no proxy yet.
func newWorld(t *testing.T, size int) *world {
	w, number := &world{t: t}, worlds.Add(1)
	for i := range size {
		a := &app{address: fmt.Sprintf("app%d.world%d.invalid:8080", i, number)}
		apps.Store(a.address, a)
		w.apps = append(w.apps, a)
	}
	return w
}

func (w *world) handlerJSON(config string) json.RawMessage {
	for i, a := range w.apps {
		config = strings.ReplaceAll(config, fmt.Sprint("APP", i), a.address)
	}
	protocol := "memory"
	if strings.Contains(config, "# cannot be probed") {
		protocol = "opaque"
	}
	tokens, err := caddyfile.Tokenize([]byte(config), "world")
	parsed := new(reverseproxy.Handler)
	if err := cmp.Or(err, parsed.UnmarshalCaddyfile(caddyfile.NewDispenser(tokens))); err != nil {
		w.t.Fatal(err)
	}
	parsed.TransportRaw = json.RawMessage(`{"protocol": "` + protocol + `"}`)
	if w.pinIdle > 0 {
		balancing := parsed.LoadBalancing
		balancing.SelectionPolicyRaw = w.withPinIdle(balancing.SelectionPolicyRaw)
	}
	return caddyconfig.JSON(parsed, nil)
}

// reload takes Caddy's steps in Caddy's order.
func (w *world) reload() {
	quiet := caddy.BaseLog{WriterRaw: json.RawMessage(`{"output": "discard"}`)}
	base, err := caddy.ProvisionContext(&caddy.Config{Logging: &caddy.Logging{Logs: map[string]*caddy.CustomLog{"default": {BaseLog: quiet}}}})
	if err != nil {
		w.t.Fatal(err)
	}
	ctx, stop := caddy.NewContext(base)
	module, err := ctx.LoadModuleByID("http.handlers.reverse_proxy", w.handlerJSON(w.config))
	if err != nil {
		w.t.Fatal(err)
	}
	var reader *reverseproxy.Handler
	if w.readConfig != "" {
		second, err := ctx.LoadModuleByID("http.handlers.reverse_proxy", w.handlerJSON(w.readConfig))
		if err != nil {
			w.t.Fatal(err)
		}
		reader = second.(*reverseproxy.Handler)
	}
	w.reader.Store(reader)
	w.handler.Store(module.(*reverseproxy.Handler))
	events, _ := ctx.App("events")
	events.(*caddyevents.App).Emit(ctx, "started", nil)
	if w.stop != nil {
		w.stop()
	}
	w.stop = stop
	w.seen.add(w.handler.Load())
}

// restart ends the config, and so its rings, before it loads the next.
func (w *world) restart() {
	w.stop()
	w.stop = nil
	w.reload()
}

func (w *world) restartWith(lines string) {
	w.config = "reverse_proxy APP0 APP1 APP2 {\n" + lines + "\n}"
	w.restart()
}

func (w *world) drain(o cluster.Order) report.Drain {
	state, err := cluster.Process.Drain(o)
	if err != nil {
		w.t.Fatal(err)
	}
	return state
}

func (w *world) status() report.Status {
	status, _ := cluster.Process.Live()[0].Status("")
	return status
}

// user is a client that keeps cookies. It is for one goroutine at a time.
type user struct {
	name    string
	cookies map[string]string
	// home is the app that has last answered it.
	home *app
	// version is its ring_version, and header what it sends besides cookies.
	version string
	header  http.Header
	// patience, if it is set, is when it hangs up.
	patience time.Duration
}

type reply struct {
	status int
	app    *app
	header http.Header
	body   string
}

func (w *world) send(u *user, method, path string) reply {
	var body io.Reader
	if method != http.MethodGet {
		body = strings.NewReader(`{"user": "` + u.name + `"}`)
	}
	return w.sendBody(u, method, path, body)
}

func (u *user) request(ctx context.Context, method, path string, body io.Reader) *http.Request {
	r := selection.Prepare(httptest.NewRequestWithContext(ctx, method, path, body))
	maps.Copy(r.Header, u.header)
	if u.version != "" {
		caddyhttp.SetVar(r.Context(), "ring_version", u.version)
	}
	r.Header.Set("X-Key", u.name)
	for name, value := range u.cookies {
		r.AddCookie(&http.Cookie{Name: name, Value: value})
	}
	return r
}

func (w *world) sendBody(u *user, method, path string, body io.Reader) reply {
	ctx, end := context.WithTimeout(context.Background(), cmp.Or(u.patience, time.Hour))
	defer end()
	recorder := httptest.NewRecorder()
	handler := w.handler.Load()
	if method == http.MethodGet {
		handler = cmp.Or(w.reader.Load(), handler)
	}
	err := handler.ServeHTTP(recorder, u.request(ctx, method, path, body), nil)
	if failure, failed := errors.AsType[caddyhttp.HandlerError](err); failed {
		return reply{status: failure.StatusCode}
	}
	for _, line := range recorder.Header()["Set-Cookie"] {
		if cookie, err := http.ParseSetCookie(line); err == nil {
			u.cookies[cookie.Name] = cookie.Value
		}
	}
	got := reply{status: recorder.Code, header: recorder.Header(), body: recorder.Body.String()}
	if address := recorder.Header().Get("App"); address != "" {
		got.app = appAt(address)
	}
	return got
}

var userNumbers atomic.Int32

func newUser() *user {
	return &user{name: fmt.Sprint("user-", userNumbers.Add(1)), cookies: map[string]string{}}
}

// logIn returns users who have sent two requests, so many for each app.
func (w *world) logIn(each int) (byApp [3][]*user) {
	for tries := 0; slices.ContainsFunc(byApp[:], func(users []*user) bool { return len(users) < each }); tries++ {
		u := newUser()
		u.home = w.send(u, http.MethodGet, "/").app
		if u.home == nil || w.send(u, http.MethodGet, "/").app != u.home || tries > 100*each {
			w.t.Fatalf("%s cannot log in", u.name)
		}
		if i := slices.Index(w.apps, u.home); len(byApp[i]) < each {
			byApp[i] = append(byApp[i], u)
		}
	}
	return byApp
}

// tally says what became of some requests.
type tally struct {
	failed, moved int
	longest       time.Duration
}

// browse has each user send a request every second for a time, and at least one.
func (w *world) browse(users []*user, method string, d time.Duration) (total tally) {
	var mu sync.Mutex
	var all sync.WaitGroup
	end := time.Now().Add(d)
	for i, u := range users {
		all.Go(func() {
			time.Sleep(time.Duration(i) * time.Second / time.Duration(len(users)))
			for more := true; more; more = time.Now().Before(end) {
				start := time.Now()
				got := w.send(u, method, "/")
				mu.Lock()
				total.longest = max(total.longest, time.Since(start))
				if got.status != http.StatusOK {
					total.failed++
				} else if got.app != u.home {
					total.moved++
					u.home = got.app
				}
				mu.Unlock()
				time.Sleep(time.Second)
			}
		})
	}
	all.Wait()
	return total
}
