package llm

import (
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/prompt"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// job is a try's prompt on its server. It is a route.Lease.
type job struct {
	try    *route.Try
	server *prompt.Server
	call   *prompt.Call
	client uint64
	// mu guards the rest, since the try may end while its response is being read.
	mu      sync.Mutex
	running prompt.Job
	// sentAt is zero until the request is on its way, and isAnswered is set by its first token or an error.
	sentAt     time.Time
	isAnswered bool
}

func (r *request) holdJob(t *route.Try) *job {
	r.job = &job{try: t, server: poolOf(t.Pool).servers[t.Member], call: &r.call, client: r.client()}
	t.Hold(r.job)
	return r.job
}

// start counts the prompt on its server, unless that has been done.
func (j *job) start() {
	if j.running == (prompt.Job{}) {
		j.running = j.server.Start(j.call.Prompt, j.call.Model)
	}
}

// Begin implements route.Lease.
func (j *job) Begin() {
	j.start()
	j.sentAt = time.Now()
}

// Report implements route.Lease.
func (*job) Report(backend.Result) {}

// Accept implements route.Lease.
func (j *job) Accept(status int) {
	if status >= http.StatusBadRequest {
		j.running.Fail()
		j.isAnswered = true
	}
}

// minGivenUp is how long a client must have waited for its leaving to say anything about the server.
const minGivenUp = 2 * time.Second

// End implements route.Lease.
func (j *job) End(failed bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.checkGivenUp()
	if j.sentAt.IsZero() {
		j.running.Cancel()
	} else if failed {
		j.running.Fail()
	}
	j.running.End()
}

// checkGivenUp counts a call that its client has left in vain as an error of the server's.
// An engine may be stuck while the server's other pages answer, and then no probe finds it.
func (j *job) checkGivenUp() {
	isGivenUp := !j.sentAt.IsZero() && !j.isAnswered && j.try.Context.Err() != nil && time.Since(j.sentAt) >= minGivenUp
	if isGivenUp && j.server.NoteGivenUp(j.client, j.sentAt) {
		j.try.Backend.Failed(j.try.Random)
	}
}

// Observe implements proxy.Observer. It watches for the first token, by which the server has read the prompt.
func (r *request) Observe(response *http.Response) {
	if r.job != nil && response.StatusCode != http.StatusSwitchingProtocols {
		response.Body = &watchedBody{ReadCloser: response.Body, job: r.job}
	}
}

type watchedBody struct {
	io.ReadCloser
	job      *job
	tokens   prompt.TokenWatch
	hasToken bool
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if n > 0 && !b.hasToken && b.tokens.Sees(p[:n]) {
		b.hasToken = true
		b.job.mu.Lock()
		b.job.running.Read()
		b.job.isAnswered = true
		b.job.mu.Unlock()
		b.job.server.NoteToken()
	}
	return n, err
}
