package consistentring_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
)

// upgradeToEcho turns an app's response into a socket that sends back what it gets.
func upgradeToEcho(response *http.Response) {
	near, far := net.Pipe()
	go func() {
		_, _ = io.Copy(far, far)
		_ = far.Close()
	}()
	response.StatusCode = http.StatusSwitchingProtocols
	response.Header.Set("Connection", "Upgrade")
	response.Header.Set("Upgrade", "echo")
	response.Body = near
}

// socket is a user's end of an upgraded connection.
type socket struct {
	conn net.Conn
	app  *app
	// ended is closed once the proxy has finished the request.
	ended chan struct{}
}

// upgradeRecorder is a ResponseWriter whose connection the proxy can take over.
type upgradeRecorder struct {
	*httptest.ResponseRecorder
	conn     net.Conn
	hijacked chan struct{}
}

func (r upgradeRecorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	close(r.hijacked)
	return r.conn, bufio.NewReadWriter(bufio.NewReader(r.conn), bufio.NewWriter(r.conn)), nil
}

// openSocket returns nil if the user gets any response but an upgrade.
func (w *world) openSocket(u *user) *socket {
	ctx, end := context.WithCancel(context.Background())
	r := u.request(ctx, get, "/socket", nil)
	r.Header.Set("Connection", "Upgrade")
	r.Header.Set("Upgrade", "echo")
	near, far := net.Pipe()
	s := &socket{conn: near, ended: make(chan struct{})}
	recorder := upgradeRecorder{httptest.NewRecorder(), far, make(chan struct{})}
	handler := w.handler.Load()
	go func() {
		defer close(s.ended)
		defer end()
		defer w.reportPanic()
		_ = handler.ServeHTTP(recorder, r, nil)
	}()
	select {
	case <-recorder.hijacked:
		s.app = appAt(recorder.Header().Get("App"))
		return s
	case <-s.ended:
		return nil
	}
}

// echoes reports whether the socket still reaches its app.
func (s *socket) echoes() bool {
	if _, err := s.conn.Write([]byte{1}); err != nil {
		return false
	}
	_, err := s.conn.Read(make([]byte, 1))
	return err == nil
}

func (s *socket) close() {
	_ = s.conn.Close()
	<-s.ended
}
