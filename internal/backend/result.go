package backend

import (
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

// Result is the one name for how a try has ended.
type Result uint8

// The results.
const (
	// Answered is a response with a status below 500.
	Answered Result = iota
	// ServerError is a 5xx that the app itself may have meant, such as 500.
	ServerError
	// GatewayError is the kind of error that says that no app was there: 502, 503, 504, or a response that lb_retry_match rejects.
	GatewayError
	// ConnectionLost is a request that may have arrived, and got no response.
	ConnectionLost
	// Refused is a request of which no byte was written, because the dial or the handshake has failed.
	Refused
	// ProxysFault is a request for which Caddy itself has lacked a port, a descriptor or memory. It says nothing about the backend.
	ProxysFault
	// ClientsFault is a request whose client has gone, or whose body could not be read. It says nothing about the backend.
	ClientsFault
)

// IsAboutBackend reports whether the result says anything about the backend.
func (r Result) IsAboutBackend() bool { return r != ProxysFault && r != ClientsFault }

// ResultOfResponse sorts a response by its status, or by a grpc-status in its head, where gRPC servers put an error that comes at once.
func ResultOfResponse(response *http.Response) Result {
	switch status := response.StatusCode; {
	case status >= http.StatusBadGateway && status <= http.StatusGatewayTimeout:
		return GatewayError
	case status >= http.StatusInternalServerError:
		return ServerError
	}
	switch response.Header.Get("Grpc-Status") {
	case "14": // unavailable
		return GatewayError
	case "2", "13", "15": // unknown, internal, data loss
		return ServerError
	}
	return Answered
}

// shortages are the errors with which the system refuses this process a connection.
var shortages = []syscall.Errno{syscall.EADDRNOTAVAIL, syscall.EADDRINUSE, syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM}

// IsShortage reports whether a connection has failed for want of this process's own ports, descriptors or memory.
// It goes by the text, since neither Caddy's dial error nor that of a DNS lookup can be unwrapped.
func IsShortage(err error) bool {
	text := err.Error()
	return slices.ContainsFunc(shortages, func(errno syscall.Errno) bool { return strings.HasSuffix(text, errno.Error()) })
}

// Counts says how a backend's tries have ended.
type Counts struct{ Requests, Erred, Cut, Refused atomic.Uint64 }

// Count notes a result.
func (c *Counts) Count(result Result) {
	c.Requests.Add(1)
	switch result {
	case ServerError, GatewayError:
		c.Erred.Add(1)
	case ConnectionLost:
		c.Cut.Add(1)
	case Refused:
		c.Refused.Add(1)
	}
}

// Trouble is what is known against a backend at one moment.
type Trouble struct {
	// RefusingSince is the start of its outage, or zero. RefusedAt is when a connection last failed.
	RefusingSince, RefusedAt time.Time
	// OpenAt is when the last port check began if that found the port open and nothing has been refused since, else zero.
	OpenAt time.Time
	// PortCheckedAt is when the last finished port check began.
	PortCheckedAt time.Time
	// FailsChecksSince is zero unless it fails active checks. ChecksConfirmed is set once more than one of them has failed.
	FailsChecksSince time.Time
	ChecksConfirmed  bool
	// SilentSince is zero unless its verdict is Silent, and a client has since tried it in vain.
	// It is when its users began to wait, and moves on while a body does.
	SilentSince time.Time
	// FailsProbeSince is zero unless its probes get errors while a control passes, which one probe is enough for.
	FailsProbeSince time.Time
	// JudgedAt is when the last probe began that has been judged, and AcquittedAt when a finding of the probes has last ended.
	JudgedAt, AcquittedAt time.Time
	// SharesFault is set if no control has passed either.
	SharesFault bool
	// User is the clock of the key that was asked about.
	User UserClock
	// Changed is closed when it is worth looking again.
	Changed <-chan struct{}
}

// Trouble takes a snapshot for the user with a key's hash.
func (b *Backend) Trouble(key uint64) Trouble {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	c := &b.probeCase
	t := Trouble{
		RefusingSince:    b.outage.since,
		RefusedAt:        b.outage.refusedAt,
		PortCheckedAt:    b.portCheck.checkedAt,
		FailsChecksSince: b.verdict.failingSince,
		ChecksConfirmed:  b.verdict.confirmed,
		JudgedAt:         c.judgedAt,
		AcquittedAt:      c.acquittedAt,
		SharesFault:      !c.sharedAt.IsZero(),
		User:             b.errors.users[key],
		Changed:          b.changed,
	}
	if b.outage.isOpen() {
		t.OpenAt = b.outage.openAt
	}
	if c.verdict == Silent && isOverdue(&b.suspicion.triedAt, time.Now()) {
		t.SilentSince = c.silentSince
	}
	if c.failures > 0 && !t.SharesFault {
		t.FailsProbeSince = c.failingSince
	}
	return t
}

// UpSince returns the time from which the backend has been up without a break, as far as is known. That is zero
// if nothing was ever against it, and now if it is down. port says whether its port is asked about, or its app.
func (b *Backend) UpSince(port, canCheckPort bool, now time.Time) time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	o := &b.outage
	refusing := !o.since.IsZero()
	isSick := !b.verdict.failingSince.IsZero() && (!port || !b.verdict.fromOutage)
	switch {
	case refusing && !o.isOpen(), isSick, !port && b.Has(Erring|FailsProbe):
		return now
	case refusing:
		return o.openSince
	}
	since := Later(o.endedAt, b.verdict.recoveredAt)
	switch {
	case !port:
		return Later(since, b.errors.doubtedAt)
	case !canCheckPort:
		return since
	case now.Sub(o.openAt) > proofLife:
		// With no traffic and no port check, an outage that it shares with the others would pass unseen.
		return Later(since, now.Add(-proofReach))
	}
	return Later(since, o.openSince.Add(-proofReach))
}

// Later returns the later of two times.
func Later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// Earlier returns the earlier of two times.
func Earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}

// unlock publishes what was changed under mu.
func (b *Backend) unlock() {
	refusing := !b.outage.since.IsZero()
	b.Set(Refusing, refusing)
	b.Set(Erring, b.errors.forManyKeys())
	c := &b.probeCase
	b.Set(FailsProbe, c.verdict != NoVerdict)
	b.Set(SharesStall, c.sharesStall())
	b.hasCase.Store(c.isExamined || c.isAgainst() || !c.sharedAt.IsZero())
	b.troubled.Store(refusing || c.isAgainst() || b.verdict.isAgainst() || b.Has(Suspect) || b.errors.recent != nil || b.errors.users != nil)
	b.mu.Unlock()
}
