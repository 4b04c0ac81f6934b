package rig

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
)

// SessionApp keeps sessions to itself, also through a Kill, and issues a new id at login. It answers with its
// address. A user whom it does not know gets 401 and a new cookie, as from most frameworks, and so is logged out for good.
//
// It cuts the connection of every request for /abort, and of each user's first one for /cut.
type SessionApp struct {
	Server
	// A Sick app fails its checks at /health and still serves. A Hung one answers nothing.
	Sick, Hung atomic.Bool
	// If the file that Deployed names appears, the app loses its sessions.
	Deployed atomic.Pointer[string]

	// mu covers a whole request, so that a deploy loses no session that came after it.
	mu            sync.Mutex
	loggedIn, cut map[string]bool
}

// NewSessionApp chooses the address of an app that does not run yet.
func NewSessionApp() *SessionApp {
	app := &SessionApp{loggedIn: map[string]bool{}, cut: map[string]bool{}}
	app.Address, app.Handler = FreeAddress(), app
	return app
}

func (s *SessionApp) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if s.Hung.Load() {
		<-r.Context().Done()
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if file := s.Deployed.Load(); file != nil && os.Remove(*file) == nil {
		clear(s.loggedIn)
	}
	var id string
	if cookie, err := r.Cookie("connect.sid"); err == nil {
		id = cookie.Value
	}
	issue := func(loggedIn bool) {
		id = "s%3A" + rand.Text()
		s.loggedIn[id] = loggedIn
		w.Header().Set("Set-Cookie", "connect.sid="+id+"; Path=/; HttpOnly")
	}
	switch loggedIn, known := s.loggedIn[id]; {
	case r.URL.Path == "/health" && s.Sick.Load():
		w.WriteHeader(http.StatusServiceUnavailable)
	case r.URL.Path == "/health":
	case r.URL.Path == "/abort", r.URL.Path == "/cut" && loggedIn && !s.cut[id]:
		s.cut[id] = s.cut[id] || r.URL.Path == "/cut"
		// Go's client would itself send the request again if no byte came back.
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = io.WriteString(conn, "HTTP/1.1 200")
			_ = conn.Close()
		}
		return
	case r.URL.Path == "/" && !known:
		issue(false)
	case r.URL.Path == "/login" && known:
		issue(true)
	case !known:
		issue(false)
		w.WriteHeader(http.StatusUnauthorized)
	case !loggedIn:
		w.WriteHeader(http.StatusUnauthorized)
	}
	_, _ = io.WriteString(w, s.Address)
}

// Visitor is a browser. It is for one goroutine at a time.
type Visitor struct {
	// Backend is where it has logged in.
	Backend string
	Cookies map[string]string
}

// LogIn has a new visitor get a session and then log in.
func LogIn(client *http.Client, address string) (*Visitor, error) {
	v := &Visitor{Cookies: map[string]string{}}
	for _, path := range []string{"/", "/login"} {
		reply := v.Get(client, address, path)
		v.Backend = reply.Body
		if reply.Status != http.StatusOK {
			return v, fmt.Errorf("GET %s: status %d from %.200s", path, reply.Status, reply.Body)
		}
	}
	return v, nil
}

// Header is the visitor's Cookie header.
func (v *Visitor) Header() string {
	var pairs []string
	for name, value := range v.Cookies {
		pairs = append(pairs, name+"="+value)
	}
	return strings.Join(pairs, "; ")
}

// Get gives status 0 if there is no response.
func (v *Visitor) Get(client *http.Client, address, path string) Reply {
	reply, err := Get(client, "http://"+address+path, "Cookie", v.Header())
	if err != nil {
		return Reply{Body: err.Error()}
	}
	for _, line := range reply.Header["Set-Cookie"] {
		if cookie, err := http.ParseSetCookie(line); err == nil {
			v.Cookies[cookie.Name] = cookie.Value
		}
	}
	return reply
}
