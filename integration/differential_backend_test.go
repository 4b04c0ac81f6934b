package integration

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/fcgi"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const (
	// fromBackend is a header of every response that a backend gives.
	fromBackend = "From-Backend"
	// firstVisit is the header of a request that only prepares a trial.
	firstVisit = "First-Visit"
)

// backendProtocol is what Caddy speaks to a scenario's backends.
type backendProtocol uint8

const (
	http1Backend backendProtocol = iota
	http2Backend
	fastCGIBackend
)

func (p backendProtocol) transport() string {
	switch p {
	case http2Backend:
		return "transport http {\nversions h2c\n}"
	case fastCGIBackend:
		return "transport fastcgi"
	}
	return ""
}

// stoppedBackends says which backends stop listening before a scenario's request.
type stoppedBackends uint8

const (
	noBackend stoppedBackends = iota
	// ownBackend is the one that has served the client's first visit.
	ownBackend
	everyBackend
)

// scriptedBackend records the requests of one trial, and answers them as its scenario says.
type scriptedBackend struct {
	trial    *trial
	address  string
	listener net.Listener
	// While isAppDead is set, it answers everything with 503, as a web server before a dead app does.
	isAppDead atomic.Bool
}

func (tr *trial) startBackends(t *testing.T) {
	for range 3 {
		tr.backends = append(tr.backends, tr.startBackend(t))
	}
	if tr.scenario.spare {
		tr.spare = tr.startBackend(t)
	}
}

func (tr *trial) startBackend(t *testing.T) *scriptedBackend {
	// The system chooses a port only if it stays taken. One that is given up could go to another program.
	address := "127.0.0.1:0"
	if tr.scenario.stopped != noBackend {
		address = rig.FreeAddress()
	}
	listener, err := net.Listen("tcp", address)
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })

	b := &scriptedBackend{trial: tr, address: listener.Addr().String(), listener: listener}
	if tr.scenario.backend == fastCGIBackend {
		go b.serveFastCGI()
	} else {
		go b.serveHTTP()
	}
	return b
}

func (tr *trial) stopBackends() {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	for _, b := range tr.backends {
		isOwn := slices.Contains(tr.reached, b.address)
		if tr.scenario.stopped == everyBackend || tr.scenario.stopped == ownBackend && isOwn {
			b.stop()
		}
	}
}

// stop returns once the port refuses connections. A process that is being forked may hold it for a moment.
func (b *scriptedBackend) stop() {
	_ = b.listener.Close()
	for b.trial.ctx.Err() == nil {
		conn, err := net.Dial("tcp", b.address)
		if err != nil {
			return
		}
		_ = conn.Close()
		time.Sleep(5 * time.Millisecond)
	}
}

func (b *scriptedBackend) serveHTTP() {
	server := &http.Server{ReadHeaderTimeout: time.Minute}
	if b.trial.scenario.backend == http2Backend {
		server.Protocols = onlyHTTP2()
	}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		b.handle(&arrival{w: w, r: r, abort: func() { panic(http.ErrAbortHandler) }})
	})
	_ = server.Serve(b.listener)
}

// serveFastCGI serves each connection by itself, since fcgi gives a handler no way to close its own.
func (b *scriptedBackend) serveFastCGI() {
	for {
		conn, err := b.listener.Accept()
		if err != nil {
			return
		}
		handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			b.handle(&arrival{w: w, r: r, abort: func() { _ = conn.Close() }})
		})
		_ = fcgi.Serve(&singleConnListener{Listener: b.listener, conn: conn}, handler)
	}
}

// singleConnListener gives one connection, and then says that it is closed.
type singleConnListener struct {
	net.Listener
	conn net.Conn
}

func (l *singleConnListener) Accept() (net.Conn, error) {
	conn := l.conn
	if conn == nil {
		return nil, net.ErrClosed
	}
	l.conn = nil
	return conn, nil
}

func (b *scriptedBackend) handle(a *arrival) {
	a.trial = b.trial
	switch {
	case b.trial.contender != caddysPolicy && isProbe(a.r):
		b.answerProbe(a)
	case b.trial.contender == promptRing && isInquiry(a.r):
		a.answerUnrecorded(http.StatusNotFound)
	case a.r.Header.Get(firstVisit) != "":
		b.trial.reach(b.address)
		a.answerUnrecorded(b.usualStatus())
	default:
		b.trial.running.Add(1)
		defer b.trial.running.Done()
		b.trial.reach(b.address)
		script := b.trial.beginRun(b.address)
		if b.isAppDead.Load() {
			script = unavailable
		}
		a.noteHead()
		a.w.Header().Set(fromBackend, "yes")
		for _, step := range script {
			step(a)
		}
	}
}

// answerProbe records a probe only if it is not as the manual promises.
func (b *scriptedBackend) answerProbe(a *arrival) {
	if !isDefaultProbe(a.r) {
		a.note("probe", a.r.Method+" "+a.r.URL.RequestURI())
	}
	for _, field := range []string{"X-Key", "Cookie", "Content-Type", "Upgrade", "X-Forwarded-For"} {
		if value := a.r.Header.Get(field); value != "" {
			a.note("probe's "+field, value)
		}
	}
	a.answerUnrecorded(b.usualStatus())
}

// usualStatus is for the requests that no script answers.
func (b *scriptedBackend) usualStatus() int {
	if b.isAppDead.Load() {
		return http.StatusServiceUnavailable
	}
	return http.StatusOK
}

// killOwnApp has the client's backend answer everything with 503, and shows that to the ring with one more visit.
// It returns when the ring's probes have come to their verdict, so that the scenario depends on no timing.
func (tr *trial) killOwnApp() {
	tr.mu.Lock()
	i := slices.IndexFunc(tr.backends, func(b *scriptedBackend) bool { return slices.Contains(tr.reached, b.address) })
	tr.mu.Unlock()
	if i < 0 {
		return
	}
	own := tr.backends[i]
	own.isAppDead.Store(true)
	if response, err := tr.newTransport().RoundTrip(tr.newChat(firstVisit, "yes")); err == nil {
		_ = response.Body.Close()
	}
	for tr.contender != caddysPolicy && tr.ctx.Err() == nil && !tr.failsProbe(own.address) {
		time.Sleep(100 * time.Millisecond)
	}
}

// failsProbe reports whether the status of the trial's ring has a verdict on a backend.
func (tr *trial) failsProbe(address string) bool {
	reply, err := rig.Get(tr.front.client, "http://"+tr.front.Admin+"/consistent_ring/status?ring="+tr.ringName())
	var statuses admin.Statuses
	if err != nil || json.Unmarshal([]byte(reply.Body), &statuses) != nil {
		return false
	}
	return slices.ContainsFunc(statuses.Rings, func(s report.Status) bool { return memberOf(s, address).Probe != nil })
}

// isInquiry reports whether a request is one by which a prompt ring asks a server for its models or slots.
func isInquiry(r *http.Request) bool {
	return r.Method == http.MethodGet && (r.URL.Path == "/v1/models" || r.URL.Path == "/props")
}

func (tr *trial) reach(address string) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	if !slices.Contains(tr.reached, address) {
		tr.reached = append(tr.reached, address)
	}
}

// beginRun counts an arrival of the request, and returns the answer to it.
func (tr *trial) beginRun(address string) backendScript {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.runs = append(tr.runs, tr.letterOf(address))
	answers := tr.scenario.answers
	return answers[min(len(tr.runs), len(answers))-1]
}

// arrival is one arrival of a request at a backend.
type arrival struct {
	trial *trial
	w     http.ResponseWriter
	r     *http.Request
	// abort drops the connection, or over HTTP/2 the stream.
	abort func()
}

// answerUnrecorded leaves no idle connection behind, since Go's client would itself repeat a GET that is cut on one.
func (a *arrival) answerUnrecorded(status int) {
	// io.Copy would write to the empty body that all requests of fcgi share.
	_, _ = io.ReadAll(a.r.Body)
	a.w.Header().Set("Connection", "close")
	a.w.WriteHeader(status)
}

// note records what a backend has seen. If the request runs again, only a different value is added.
// So these facts do not depend on the number of runs, and still show a repeat that is not faithful.
func (a *arrival) note(name, value string) {
	tr := a.trial
	tr.mu.Lock()
	defer tr.mu.Unlock()
	name = "backend's " + name
	value = strings.ReplaceAll(value, tr.host, "HOST")
	if earlier, seen := tr.facts[name]; seen && earlier != value {
		value = earlier + ", then " + value
	}
	tr.facts[name] = value
}

func (a *arrival) noteHead() {
	r := a.r
	a.note("request", fmt.Sprintf("%s %s%s %s", r.Method, r.Host, r.URL.RequestURI(), r.Proto))
	a.note("framing", fmt.Sprint(r.ContentLength, r.TransferEncoding))
	header := r.Header.Clone()
	if header.Get("Sec-WebSocket-Key") != "" {
		// Caddy draws this at random for a WebSocket over HTTP/2 or HTTP/3.
		header.Set("Sec-WebSocket-Key", "set")
	}
	a.note("header", headerText(header))
}

// backendScript is how a backend answers one arrival, step by step.
type backendScript []func(*arrival)

// responds reads the request and gives a whole response.
func responds(status int) backendScript {
	return backendScript{readRequest, sendStatus(status), sendText("status " + strconv.Itoa(status))}
}

// cuts reads the request and gives no response.
var cuts = backendScript{readRequest, dropConnection}

func readRequest(a *arrival) {
	body, err := io.ReadAll(a.r.Body)
	if err != nil {
		a.note("body", "broken")
		return
	}
	a.note("body", digestOf(body))
	a.note("trailer", headerText(a.r.Trailer))
}

// readMessage reads one message from a body that is still open.
func readMessage(a *arrival) {
	message := make([]byte, len(streamMessage))
	n, _ := io.ReadFull(a.r.Body, message)
	a.note("message", string(message[:n]))
}

func setHeader(field, value string) func(*arrival) {
	return func(a *arrival) { a.w.Header().Add(field, value) }
}

func setTrailer(field, value string) func(*arrival) {
	return setHeader(http.TrailerPrefix+field, value)
}

func sendStatus(status int) func(*arrival) {
	return func(a *arrival) { a.w.WriteHeader(status) }
}

func sendText(text string) func(*arrival) {
	return func(a *arrival) { _, _ = io.WriteString(a.w, text) }
}

func flushResponse(a *arrival) { _ = http.NewResponseController(a.w).Flush() }

func dropConnection(a *arrival) { a.abort() }

func letClientGoOn(a *arrival) { a.trial.passTurn(a.trial.clientsTurn) }

func awaitClient(a *arrival) { a.trial.await(a.trial.backendsTurn, "the client has had its turn") }

func awaitHangUp(a *arrival) { a.trial.await(a.r.Context().Done(), "Caddy hangs up on the backend") }

// echoOnSocket accepts a WebSocket and returns one message. Then it closes the socket, or waits until the client has.
func echoOnSocket(closesFirst bool) func(*arrival) {
	return func(a *arrival) {
		conn, buffered, err := http.NewResponseController(a.w).Hijack()
		if err != nil {
			a.note("socket", err.Error())
			return
		}
		defer func() { _ = conn.Close() }()
		_ = conn.SetDeadline(time.Now().Add(trialTimeout))
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\n"+
			"Connection: Upgrade\r\nUpgrade: websocket\r\n"+fromBackend+": yes\r\n\r\n")
		_, _ = io.CopyN(conn, buffered, int64(len(streamMessage)))
		if closesFirst {
			awaitClient(a)
			return
		}
		_, err = io.Copy(io.Discard, buffered)
		a.note("socket", endOf(err))
	}
}

// digestOf returns a short body as it is, and the length and hash of a long one.
func digestOf(body []byte) string {
	if len(body) <= 100 {
		return string(body)
	}
	return fmt.Sprintf("%d bytes, %.8x", len(body), sha256.Sum256(body))
}
