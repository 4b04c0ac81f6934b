package rig

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"time"
)

// Server is a backend that can die and come back at the same address.
type Server struct {
	Address  string
	Handler  http.Handler
	running  *http.Server
	listener net.Listener
}

// Start listens, and does nothing if the server runs already.
func (s *Server) Start() error {
	if s.running != nil {
		return nil
	}
	listener, err := net.Listen("tcp", s.Address)
	// A process that is being forked may still hold the listener that Kill closed.
	for tries := 0; errors.Is(err, syscall.EADDRINUSE) && tries < 200; tries++ {
		time.Sleep(5 * time.Millisecond)
		listener, err = net.Listen("tcp", s.Address)
	}
	if err != nil {
		return err
	}
	running := &http.Server{Handler: s.Handler, ReadHeaderTimeout: time.Minute, MaxHeaderBytes: 4 << 20}
	s.running, s.listener = running, listener
	go func() { _ = running.Serve(listener) }()
	return nil
}

// Kill closes the listener and every connection at once.
func (s *Server) Kill() {
	if s.running != nil {
		// Serve may not have taken the listener yet.
		_ = s.listener.Close()
		_ = s.running.Close()
		s.running = nil
	}
}

// Shutdown closes the listener and the idle connections, and lets running requests finish.
func (s *Server) Shutdown() {
	stopped, stop := context.WithCancel(context.Background())
	stop()
	_ = s.listener.Close()
	_ = s.running.Shutdown(stopped)
	s.running = nil
}

// NewClient keeps enough connections for an open-loop load, and uses no proxy from the environment.
func NewClient() *http.Client {
	return &http.Client{Timeout: 2 * time.Minute, Transport: &http.Transport{MaxIdleConnsPerHost: 2048, DisableCompression: true}}
}

// Reply is a whole response.
type Reply struct {
	Status int
	Header http.Header
	Body   string
}

// Fetch sends a request and reads the response.
func Fetch(client *http.Client, request *http.Request) (Reply, error) {
	response, err := client.Do(request)
	if err != nil {
		return Reply{}, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	return Reply{response.StatusCode, response.Header, string(body)}, err
}

// Get fetches a URL. headers holds names and values in turn.
func Get(client *http.Client, url string, headers ...string) (Reply, error) {
	request, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return Reply{}, err
	}
	for i := 0; i+1 < len(headers); i += 2 {
		request.Header.Add(headers[i], headers[i+1])
	}
	if host := request.Header.Get("Host"); host != "" {
		request.Host = host
	}
	return Fetch(client, request)
}

// Stream is a request whose answer has begun and does not end.
type Stream struct {
	Status int
	Header http.Header
	conn   net.Conn
}

// OpenStream sends a GET with whole header lines on a connection of its own.
func OpenStream(address string, headerLines ...string) (*Stream, error) {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return nil, err
	}
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(conn, "GET /stream HTTP/1.1\r\nHost: "+address+"\r\n"+strings.Join(headerLines, "\r\n")+"\r\n\r\n")
	for answers := bufio.NewReader(conn); ; {
		response, err := http.ReadResponse(answers, nil) //nolint:bodyclose // Close ends the connection.
		if err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		if response.StatusCode != http.StatusEarlyHints {
			return &Stream{response.StatusCode, response.Header, conn}, nil
		}
	}
}

// AwaitClose returns what has come, once either side has closed the stream.
func (s *Stream) AwaitClose() []byte {
	rest, _ := io.ReadAll(s.conn)
	return rest
}

// Close hangs up.
func (s *Stream) Close() { _ = s.conn.Close() }
