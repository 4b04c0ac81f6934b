package integration

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/quic-go/quic-go/http3"
	"golang.org/x/net/http2"
)

// clientProtocol is what a scenario's client speaks to Caddy.
type clientProtocol string

const (
	overHTTP10 clientProtocol = "HTTP1.0"
	overHTTP11 clientProtocol = "HTTP1.1"
	overHTTP2  clientProtocol = "HTTP2"
	overHTTP3  clientProtocol = "HTTP3"
)

func (p clientProtocol) scheme() string {
	if p == overHTTP3 {
		return "https"
	}
	return "http"
}

// streamMessage is the unit in which both sides of a stream write.
const streamMessage = "data: {}\n\n"

const (
	chatPath = "/v1/chat/completions"
	chatBody = `{"model": "m", "messages": [{"role": "user", "content": "Hello"}]}`
)

// newTransport returns a transport with no connection yet. Its connections last until the test ends.
func (tr *trial) newTransport() http.RoundTripper {
	t := tr.front.t
	switch tr.protocol {
	case overHTTP10:
		return http10Transport{}
	case overHTTP2:
		return newH2CTransport(t)
	case overHTTP3:
		transport := &http3.Transport{TLSClientConfig: &tls.Config{RootCAs: tr.front.roots}, DisableCompression: true}
		t.Cleanup(func() { _ = transport.Close() })
		return transport
	}
	transport := &http.Transport{DisableCompression: true}
	t.Cleanup(transport.CloseIdleConnections)
	return transport
}

// newH2CTransport returns a transport for HTTP/2 without TLS.
//
//nolint:staticcheck // net/http's transport, which replaces this one, refuses the :protocol header of a WebSocket.
func newH2CTransport(t *testing.T) http.RoundTripper {
	transport := &http2.Transport{AllowHTTP: true, DisableCompression: true}
	transport.DialTLSContext = func(ctx context.Context, network, address string, _ *tls.Config) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	t.Cleanup(transport.CloseIdleConnections)
	return transport
}

// http10Transport writes requests itself, since Go's client speaks no HTTP/1.0.
type http10Transport struct{}

func (http10Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	var text strings.Builder
	if err := r.Write(&text); err != nil {
		return nil, err
	}
	conn, err := net.Dial("tcp", r.URL.Host)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(r.Context(), func() { _ = conn.Close() })
	if _, err := io.WriteString(conn, strings.Replace(text.String(), " HTTP/1.1\r\n", " HTTP/1.0\r\n", 1)); err != nil {
		return nil, err
	}
	return http.ReadResponse(bufio.NewReader(conn), r)
}

// newRequest returns a request for the trial's site. headers holds names and values in turn.
func (tr *trial) newRequest(method, path string, body io.Reader, headers ...string) *http.Request {
	url := tr.protocol.scheme() + "://" + tr.front.addressFor(tr.protocol) + path
	r, err := http.NewRequestWithContext(tr.ctx, method, url, body)
	if err != nil {
		panic(err)
	}
	r.Host = tr.host
	r.Header.Set("X-Key", "alice")
	r.Header.Set("Cookie", "theme=dark")
	for _, cookie := range tr.cookies {
		r.AddCookie(cookie)
	}
	for pair := range slices.Chunk(headers, 2) {
		r.Header.Add(pair[0], pair[1])
	}
	return r
}

func (tr *trial) newChat(headers ...string) *http.Request {
	headers = append(headers, "Content-Type", "application/json")
	return tr.newRequest(http.MethodPost, chatPath, strings.NewReader(chatBody), headers...)
}

// newOpenRequest returns a POST whose body has one message, and stays open until the returned function is called.
func (tr *trial) newOpenRequest(headers ...string) (r *http.Request, endBody func()) {
	rest, writer := io.Pipe()
	endBody = func() { _ = writer.Close() }
	context.AfterFunc(tr.ctx, func() { _ = writer.CloseWithError(tr.ctx.Err()) })
	body := struct {
		io.Reader
		io.Closer
	}{io.MultiReader(strings.NewReader(streamMessage), rest), rest}
	return tr.newRequest(http.MethodPost, "/service/Method", body, headers...), endBody
}

// visitFirst gives the client a backend, and with a browser ring a cookie. It is a chat, so that every ring finds a key.
func (tr *trial) visitFirst() {
	response, err := tr.newTransport().RoundTrip(tr.newChat(firstVisit, "yes"))
	if err != nil {
		tr.front.t.Errorf("%s: the first visit failed: %v", tr.scenario.name, err)
		return
	}
	_, _ = io.Copy(io.Discard, response.Body)
	_ = response.Body.Close()
	tr.cookies = response.Cookies()
	if tr.contender == returningUser && len(tr.cookies) == 0 {
		tr.front.t.Errorf("%s: the first visit got status %d and no cookie", tr.scenario.name, response.StatusCode)
	}
}

// begin sends a request and records the response's head. It returns nil if there is none.
func (tr *trial) begin(r *http.Request) *clientResponse {
	var interim []string
	trace := &httptrace.ClientTrace{Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
		// Caddy and the backend may each send a 100, in a race.
		interim = slices.Compact(append(interim, strings.TrimSpace(fmt.Sprint(status, " ", header.Get("Link")))))
		tr.note("1xx", strings.Join(interim, ", "))
		return nil
	}}
	r = r.WithContext(httptrace.WithClientTrace(r.Context(), trace))
	response, err := tr.newTransport().RoundTrip(r) //nolint:bodyclose // The scenario's client closes it.
	if err != nil {
		tr.note("status", "none")
		return nil
	}
	tr.note("status", strconv.Itoa(response.StatusCode))
	tr.note("framing", fmt.Sprint(response.Proto, " ", response.ContentLength, response.TransferEncoding))
	tr.noteHeader(response.Header.Clone())
	return &clientResponse{tr, response}
}

func (tr *trial) noteHeader(header http.Header) {
	header.Del("Date")
	cookies := header["Set-Cookie"]
	isRings := func(line string) bool { return strings.HasPrefix(line, "ring_") }
	appsCookies := slices.DeleteFunc(slices.Clone(cookies), isRings)
	if own := len(cookies) - len(appsCookies); own > 0 {
		tr.note("ring's cookies", strconv.Itoa(own))
	}
	header["Set-Cookie"] = appsCookies
	for field, values := range header {
		tr.note("header "+field, strings.Join(values, " | "))
	}
}

// clientResponse records a response as the client reads it. Its methods do nothing if there was no response.
type clientResponse struct {
	trial *trial
	*http.Response
}

func (r *clientResponse) readMessage() {
	if r == nil {
		return
	}
	message := make([]byte, len(streamMessage))
	n, _ := io.ReadFull(r.Body, message)
	r.trial.note("message", string(message[:n]))
}

func (r *clientResponse) readToEnd() {
	if r == nil {
		return
	}
	body, err := io.ReadAll(r.Body)
	r.trial.note("body", digestOf(body))
	r.trial.note("end", endOf(err))
	r.trial.note("trailer", headerText(r.Trailer))
	r.hangUp()
}

func (r *clientResponse) hangUp() {
	if r != nil {
		_ = r.Body.Close()
	}
}

// endOf says how a read to the end has ended.
func endOf(err error) string {
	switch {
	case err == nil:
		return "clean"
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return "never"
	}
	return "broken"
}

// sends returns a client that sends a whole request and reads the whole response.
func sends(method, path, body string, headers ...string) func(*trial) {
	return func(tr *trial) {
		tr.begin(tr.newRequest(method, path, strings.NewReader(body), headers...)).readToEnd()
	}
}

var (
	getsPage  = sends(http.MethodGet, "/page?q=a%2Fb", "")
	postsForm = sends(http.MethodPost, "/orders", "item=7", "Content-Type", "application/x-www-form-urlencoded")
	chats     = postsJSON(chatPath, chatBody)
)

func postsJSON(path, body string, headers ...string) func(*trial) {
	return sends(http.MethodPost, path, body, append(headers, "Content-Type", "application/json")...)
}

// ignoringFraming is for a stream that ends as soon as it begins. With any policy, Caddy's first flush
// then races with the end of the response, and the winner decides whether that has a Content-Length.
func ignoringFraming(client func(*trial)) func(*trial) {
	return func(tr *trial) {
		client(tr)
		tr.note("framing", "")
		tr.note("header Content-Length", "")
	}
}

// chatsWithTrailer sends a body of unknown length, and a trailer after it.
func chatsWithTrailer(tr *trial) {
	r := tr.newChat()
	r.ContentLength = -1
	r.Trailer = http.Header{"Checksum": {"1234"}}
	tr.begin(r).readToEnd()
}

func eventsRequest(tr *trial) *http.Request {
	return tr.newRequest(http.MethodGet, "/events", nil, "Accept", "text/event-stream")
}

func pageRequest(tr *trial) *http.Request { return tr.newRequest(http.MethodGet, "/page", nil) }

func chatRequest(tr *trial) *http.Request { return tr.newChat() }

// follows returns a client that reads one message before the backend goes on, and then the rest.
func follows(request func(*trial) *http.Request) func(*trial) {
	return func(tr *trial) {
		response := tr.begin(request(tr))
		response.readMessage()
		tr.passTurn(tr.backendsTurn)
		response.readToEnd()
	}
}

// leavesAfterOneMessage returns a client that hangs up in the middle of the response.
func leavesAfterOneMessage(request func(*trial) *http.Request) func(*trial) {
	return func(tr *trial) {
		response := tr.begin(request(tr))
		response.readMessage()
		response.hangUp()
	}
}

// leavesUnanswered returns a client that hangs up once the backend says so, before any response.
func leavesUnanswered(request func(*trial) *http.Request) func(*trial) {
	return func(tr *trial) {
		ctx, hangUp := context.WithCancel(tr.ctx)
		go func() {
			tr.await(tr.clientsTurn, "the backend has the request")
			hangUp()
		}()
		tr.begin(request(tr).WithContext(ctx)).readToEnd()
	}
}

var grpcHeaders = []string{"Content-Type", "application/grpc", "Te", "trailers"}

func openCall(tr *trial) *http.Request {
	r, _ := tr.newOpenRequest(grpcHeaders...)
	return r
}

// keepsSending reads a whole response while its own side of the stream stays open.
func keepsSending(tr *trial) { tr.begin(openCall(tr)).readToEnd() }

// endsCallAfterReply closes its side of a stream only once it has had a message.
func endsCallAfterReply(tr *trial) {
	r, endBody := tr.newOpenRequest(grpcHeaders...)
	response := tr.begin(r)
	response.readMessage()
	endBody()
	response.readToEnd()
}

// usesSocket returns a client that opens a WebSocket and has one message echoed. Then it closes the socket,
// or waits until the backend has.
func usesSocket(closesFirst bool) func(*trial) {
	return func(tr *trial) {
		response, socket := tr.openSocket()
		if socket == nil {
			response.readToEnd()
			return
		}
		stop := context.AfterFunc(tr.ctx, response.hangUp)
		defer stop()
		_, _ = io.WriteString(socket, streamMessage)
		response.readMessage()
		if !closesFirst {
			tr.passTurn(tr.backendsTurn)
			response.readToEnd()
		}
		_ = socket.Close()
		response.hangUp()
	}
}

// openSocket returns the response to a WebSocket's handshake, and the side to write to if it has succeeded.
func (tr *trial) openSocket() (*clientResponse, io.WriteCloser) {
	if tr.protocol == overHTTP11 {
		response := tr.begin(tr.newRequest(http.MethodGet, "/socket", nil,
			"Connection", "Upgrade", "Upgrade", "websocket", "Sec-WebSocket-Key", "MDEyMzQ1Njc4OWFiY2RlZg=="))
		if response == nil || response.StatusCode != http.StatusSwitchingProtocols {
			return response, nil
		}
		return response, response.Body.(io.WriteCloser)
	}

	body, socket := io.Pipe()
	context.AfterFunc(tr.ctx, func() { _ = socket.Close() })
	r := tr.newRequest(http.MethodConnect, "/socket", body)
	if tr.protocol == overHTTP3 {
		r.Proto = "websocket"
	} else {
		r.Header.Set(":protocol", "websocket")
	}
	response := tr.begin(r)
	if response == nil || response.StatusCode != http.StatusOK {
		return response, nil
	}
	return response, socket
}
