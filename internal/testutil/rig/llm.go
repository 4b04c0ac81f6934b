package rig

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"
)

// LLM is a mock of an LLM server. It answers a POST with its name, once it has had a slot for the time in X-Work, or else for Work.
type LLM struct {
	Name string
	// Models is nil for a server with no list. Key, if it is set, is needed for every request.
	Models []string
	Key    string
	Work   time.Duration
	// TellsSlots gives it llama-server's /props.
	TellsSlots bool
	// Fault is the status of every response, or 0.
	Fault atomic.Int32
	// Prompts counts the POSTs that have arrived, Queued those that found no free slot, and Questions the GETs.
	Prompts, Queued, Questions atomic.Int32

	slots chan struct{}
}

// NewLLM returns a server that runs so many prompts at once.
func NewLLM(name string, slots int, work time.Duration) *LLM {
	return &LLM{Name: name, Work: work, slots: make(chan struct{}, slots)}
}

func (l *LLM) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodPost {
		l.Prompts.Add(1)
		_, _ = io.Copy(io.Discard, r.Body)
	} else {
		l.Questions.Add(1)
	}
	switch {
	case l.Fault.Load() != 0:
		w.WriteHeader(int(l.Fault.Load()))
	case l.Key != "" && r.Header.Get("Authorization") != "Bearer "+l.Key:
		w.WriteHeader(http.StatusUnauthorized)
	case r.Method == http.MethodPost:
		l.work(r)
		_, _ = io.WriteString(w, l.Name)
	case r.URL.Path == "/v1/models" && l.Models != nil:
		_, _ = fmt.Fprintf(w, `{"object": "list", "data": [{"id": "%s"}]}`, strings.Join(l.Models, `"}, {"id": "`))
	case r.URL.Path == "/props" && l.TellsSlots:
		_, _ = fmt.Fprintf(w, `{"total_slots": %d}`, cap(l.slots))
	default:
		http.NotFound(w, r)
	}
}

func (l *LLM) work(r *http.Request) {
	select {
	case l.slots <- struct{}{}:
	default:
		l.Queued.Add(1)
		l.slots <- struct{}{}
	}
	work, _ := time.ParseDuration(r.Header.Get("X-Work"))
	time.Sleep(cmp.Or(work, l.Work))
	<-l.slots
}
