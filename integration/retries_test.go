package integration

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"math/big"
	"net"
	"net/http"
	"net/http/fcgi"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go/http3"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

func (p *proxy) request(method, path, body string, headers ...string) rig.Reply {
	p.t.Helper()
	request, err := http.NewRequest(method, "http://"+p.Site+path, strings.NewReader(body))
	must(p.t, err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	reply, err := rig.Fetch(p.client, request)
	must(p.t, err)
	return reply
}

func TestTheRingsOwnRetryKeepsTheDNSAnswer(t *testing.T) {
	t.Parallel()
	backends, names := startPool(t, 3), startResolver(t)
	names.set("app.test", backends.addresses...)
	p := startProxy(t, names.ringOf(replaced(t, names.srv("app.test"), "50ms", "1h"), "", ""))
	before := p.place(20)
	queries := names.srvQueries.Load()
	names.down.Store(true)
	for _, b := range backends.backends {
		b.sick.Store(true)
	}
	if status := p.get("/health").Status; status != http.StatusServiceUnavailable {
		t.Fatalf("the request with no key got %d", status)
	}
	wantSame(t, before, p.place(20))
	if more := names.srvQueries.Load() - queries; more > 0 {
		t.Errorf("%d more queries", more)
	}
}

// selfSigned returns a certificate for 127.0.0.1 that ends at a given time, and its PEM form.
func selfSigned(t *testing.T, end time.Time) (*tls.Certificate, string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotBefore: end.Add(-48 * time.Hour), NotAfter: end,
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

// startHTTPS returns the address of a backend that shows whichever certificate is current.
func startHTTPS(t *testing.T, current *atomic.Pointer[tls.Certificate]) string {
	config := &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current.Load(), nil }}
	listener, err := tls.Listen("tcp", rig.FreeAddress(), config)
	must(t, err)
	address := listener.Addr().String()
	server := &http.Server{Handler: saying(address), ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return address
}

func saying(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) }
}

func TestKeysLeaveABackendWhoseCertificateHasExpired(t *testing.T) {
	t.Parallel()
	valid, validPEM := selfSigned(t, time.Now().Add(time.Hour))
	expired, expiredPEM := selfSigned(t, time.Now().Add(-time.Hour))
	var certificates [2]atomic.Pointer[tls.Certificate]
	certificates[0].Store(expired)
	certificates[1].Store(valid)
	bad, good := startHTTPS(t, &certificates[0]), startHTTPS(t, &certificates[1])
	p := newProxy(t)
	transport := fmt.Sprintf("transport http {\ntls_trust_pool file %s\n}", p.file("roots.pem", validPEM+expiredPEM))
	p.start(ringOf([]string{bad, good}, "", transport))

	for i := range 30 {
		if reply := p.request(http.MethodPost, "/", "a form", "X-Key", keyName(i)); reply.Body != good {
			t.Fatalf("%s got %d from %q", keyName(i), reply.Status, reply.Body)
		}
	}
	p.awaitLog(left, "unhealthy")
	// A port that stays open for two seconds would end the outage, if the probe made no handshake.
	time.Sleep(2500 * time.Millisecond)
	if returns := p.logged(joined); len(returns) > 0 {
		t.Errorf("the backend has come back with its old certificate: %+v", returns)
	}
	certificates[0].Store(valid)
	eventually(t, "its keys return", func() bool { return slices.Contains(p.place(30), bad) })
}

func TestANameThatAClientChoosesStartsNoOutage(t *testing.T) {
	t.Parallel()
	valid, validPEM := selfSigned(t, time.Now().Add(time.Hour))
	var certificate atomic.Pointer[tls.Certificate]
	certificate.Store(valid)
	addresses := []string{startHTTPS(t, &certificate), startHTTPS(t, &certificate)}
	p := newProxy(t)
	transport := fmt.Sprintf("transport http {\ntls_trust_pool file %s\ntls_server_name {header.X-Name}\nkeepalive off\n}", p.file("roots.pem", validPEM))
	p.start(ringOf(addresses, "", transport))

	before := p.placeAt("/", 20, "X-Name", "127.0.0.1")
	for i := range 20 {
		if status := p.get("/", "X-Key", keyName(i), "X-Name", "wrong.test").Status; status != http.StatusBadGateway {
			t.Fatalf("a wrong name got %d", status)
		}
	}
	wantSame(t, before, p.placeAt("/", 20, "X-Name", "127.0.0.1"))
	for _, m := range p.status().Members {
		if m.State != "up" {
			t.Errorf("%s is %s", m.Upstream, m.State)
		}
	}
}

func TestKeysLeaveADeadHTTP3Backend(t *testing.T) {
	t.Parallel()
	valid, validPEM := selfSigned(t, time.Now().Add(time.Hour))
	var addresses []string
	var sockets []net.PacketConn
	for range 2 {
		socket, err := net.ListenPacket("udp", "127.0.0.1:0")
		must(t, err)
		t.Cleanup(func() { _ = socket.Close() })
		sockets = append(sockets, socket)
		addresses = append(addresses, socket.LocalAddr().String())
	}
	// Nothing reads the first socket.
	server := &http3.Server{Handler: saying(addresses[1]), TLSConfig: &tls.Config{Certificates: []tls.Certificate{*valid}}}
	go func() { _ = server.Serve(sockets[1]) }()
	t.Cleanup(func() { _ = server.Close() })
	p := newProxy(t)
	p.start(ringOf(addresses, "", fmt.Sprintf("transport http {\nversions 3\ntls_trust_pool file %s\n}", p.file("roots.pem", validPEM))))

	atOnce(30, func(i int) {
		if got := p.served("X-Key", keyName(i)); got != addresses[1] {
			t.Errorf("%s: %s", keyName(i), got)
		}
	})
	if event := p.awaitLog(left, "unhealthy"); event.Upstream != addresses[0] {
		t.Errorf("%s has left", event.Upstream)
	}
}

// startFastCGI returns the addresses of two apps, and a function that takes what they have seen since its last call.
func startFastCGI(t *testing.T) (addresses string, takeSeen func() []string) {
	var mu sync.Mutex
	var seen []string
	for range 2 {
		listener, err := net.Listen("tcp", rig.FreeAddress())
		must(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		addresses += listener.Addr().String() + " "
		go func() {
			_ = fcgi.Serve(listener, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				mu.Lock()
				defer mu.Unlock()
				seen = append(seen, strings.TrimSpace(r.Method+" "+r.URL.RequestURI()+" "+r.Header.Get("X-Seen")))
			}))
		}()
	}
	return addresses, func() (taken []string) {
		mu.Lock()
		defer mu.Unlock()
		taken, seen = seen, nil
		return taken
	}
}

func TestACopyKeepsTheClientsOriginalRequest(t *testing.T) {
	t.Parallel()
	addresses, takeSeen := startFastCGI(t)
	p := newProxy(t)
	p.file("index.php", "")
	p.start(fmt.Sprintf("root * %s\nphp_fastcgi %s{\nlb_policy consistent_ring {\nbroadcast PURGE\n}\n"+
		"header_up X-Seen \"{orig_uri} {header.X-Forwarded-Proto}\"\n}\n", p.Dir, addresses))

	for method, copies := range map[string]int{http.MethodGet: 1, "PURGE": 2} {
		p.request(method, "/news/1?page=2", "", "X-Forwarded-Proto", "as-sent")
		want := slices.Repeat([]string{method + " /news/1?page=2 /news/1?page=2 as-sent"}, copies)
		if got := takeSeen(); !slices.Equal(got, want) {
			t.Errorf("the apps have seen %q, want %q", got, want)
		}
	}
}

func TestAnInquiryHasItsOwnURI(t *testing.T) {
	t.Parallel()
	addresses, takeSeen := startFastCGI(t)
	p := startProxy(t, "reverse_proxy "+addresses+"{\nlb_policy consistent_ring prompt\ntransport fastcgi\nheader_up X-Seen {orig_uri}\n}\n")
	p.request(http.MethodPost, "/v1/chat/completions", `{"model": "m", "messages": [{"role": "user", "content": "hi"}]}`, "Content-Type", "application/json")

	var seen []string
	eventually(t, "a server is asked for its models", func() bool {
		seen = append(seen, takeSeen()...)
		return slices.Contains(seen, "GET /v1/models /v1/models")
	})
	for _, line := range seen {
		if strings.HasPrefix(line, "GET") && strings.Contains(line, "/chat/") {
			t.Errorf("an app has seen %q", line)
		}
	}
}

func TestAGetThatCrashesBackendsOverKeptConnectionsReachesTwo(t *testing.T) {
	t.Parallel()
	var addresses []string
	var crashes atomic.Int32
	for range 5 {
		listener, err := net.Listen("tcp", rig.FreeAddress())
		must(t, err)
		addresses = append(addresses, listener.Addr().String())
		server := new(http.Server)
		server.Handler = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/crash" {
				crashes.Add(1)
				_ = server.Close()
			}
		})
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(func() { _ = server.Close() })
	}
	p := startProxy(t, ringOf(addresses, "", ""))
	// This leaves an idle connection to each backend.
	p.place(100)
	p.get("/crash", "X-Key", "fatal")
	if got := crashes.Load(); got != 2 {
		t.Errorf("%d backends have crashed, want 2", got)
	}
}
