package caddyhost

import (
	"bufio"
	"errors"
	"math"
	"net"
	"net/http"

	"github.com/caddyserver/caddy/v2"
)

// checkStreamCloseDelayChanged takes the steps of a reload and of a stop while a socket is open.
func checkStreamCloseDelayChanged(ctx caddy.Context) error {
	t := new(trial)
	t.onProvision = func(caddy.Context) error {
		t.proxy.StreamCloseDelay = math.MaxInt64
		return nil
	}
	if err := t.load(ctx); err != nil {
		return err
	}
	socket := t.openSocket()
	defer socket.close()
	if !socket.isOpen() {
		return errors.New("a socket did not open, or its request ended before it")
	}

	_ = t.proxy.Cleanup()
	if !socket.isOpen() {
		return errors.New("a reload closed a socket")
	}

	closer := *t.proxy
	closer.StreamCloseDelay = 0
	_ = closer.Cleanup()
	if socket.isOpen() {
		return errors.New("the copy left a socket open")
	}
	return nil
}

// trialSocket is an upgraded connection through a trial's proxy, made of pipes in memory.
type trialSocket struct {
	client, backend net.Conn
	// ended is closed once the proxy has returned.
	ended chan struct{}
}

func (t *trial) openSocket() *trialSocket {
	client, fromClient := net.Pipe()
	backend, toBackend := net.Pipe()
	s := &trialSocket{client: client, backend: backend, ended: make(chan struct{})}

	upgrade := http.Header{"Connection": {"Upgrade"}, "Upgrade": {"trial"}}
	t.response = &http.Response{StatusCode: http.StatusSwitchingProtocols, Proto: "HTTP/1.1", Header: upgrade, Body: toBackend}
	r := trialRequest(http.MethodGet)
	r.Header = upgrade.Clone()
	go func() {
		defer close(s.ended)
		defer s.hangUp()
		// A panic would end the process. This way the check finds the socket closed.
		defer func() { _ = recover() }()
		_ = t.handler.ServeHTTP(hijackedResponse{conn: fromClient}, r, noHandler)
	}()
	return s
}

// isOpen reports whether a byte gets from the client to the backend.
func (s *trialSocket) isOpen() bool {
	message := []byte{0}
	if _, err := s.client.Write(message); err != nil {
		return false
	}
	_, err := s.backend.Read(message)
	return err == nil
}

func (s *trialSocket) hangUp() {
	_ = s.client.Close()
	_ = s.backend.Close()
}

// close hangs up, and waits for the proxy to return.
func (s *trialSocket) close() {
	s.hangUp()
	<-s.ended
}

// hijackedResponse is a writer that hands over a connection.
type hijackedResponse struct {
	discardedResponse
	conn net.Conn
}

func (w hijackedResponse) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return w.conn, bufio.NewReadWriter(bufio.NewReader(w.conn), bufio.NewWriter(w.conn)), nil
}
