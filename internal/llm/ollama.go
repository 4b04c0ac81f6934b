package llm

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/backend"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/route"
)

// isOllamaPath reports whether a path is in Ollama's own API.
func isOllamaPath(path string) bool { return strings.HasPrefix(path, baseOf(path)+"/api/") }

// ollamaCommands has the command of Ollama's CLI for each path that changes a server's models.
var ollamaCommands = map[string]string{"pull": "pull", "push": "push", "create": "create", "copy": "cp", "delete": "rm"}

// ollamaCommand returns the command that a request is a part of, if that changes a server's models, or else "".
func ollamaCommand(r *http.Request) string {
	if r.Method != http.MethodPost && r.Method != http.MethodDelete {
		return ""
	}
	action, isOllamas := strings.CutPrefix(r.URL.Path, baseOf(r.URL.Path)+"/api/")
	switch {
	case !isOllamas:
		return ""
	case strings.HasPrefix(action, "blobs/"):
		return "create"
	}
	return ollamaCommands[action]
}

// refuseCommand keeps one of several servers from carrying out a command, whose client would take that for all of them.
func (r *request) refuseCommand(command string) *proxy.Reply {
	return r.errorReply(http.StatusForbidden, `This address leads to several servers, and "ollama `+command+
		`" would reach only one of them. Run it on the server itself, or set OLLAMA_HOST to that server's address.`)
}

// unloadTimeout is how long a server may take to unload a model.
const unloadTimeout = 30 * time.Second

// unloadEverywhere sends "ollama stop" to all servers that list the model. It returns nil if none of them is up.
func (r *request) unloadEverywhere(t *route.Try) *proxy.Reply {
	var servers []backend.Upstream
	for member, s := range r.survey(t) {
		if !s.isAway && s.List.Has(r.call.Model) {
			servers = append(servers, t.Upstreams[member])
		}
	}
	if servers == nil {
		return nil
	}
	return &proxy.Reply{Address: servers[0].String(), Make: func() *http.Response { return r.unload(servers) }}
}

// unload returns the first failure, or else the first server's answer.
func (r *request) unload(servers []backend.Upstream) *http.Response {
	ctx, cancel := context.WithTimeout(r.exchange.Context, unloadTimeout)
	defer cancel()
	order, _ := json.Marshal(map[string]any{"model": r.call.ModelAsSent, "keep_alive": 0})
	answers := make([]answer, len(servers))
	var asking sync.WaitGroup
	for i, server := range servers {
		subrequest := r.newJSONRequest(ctx, server)
		subrequest.Request.Header.Set("Content-Type", "application/json")
		subrequest.Request.Body = io.NopCloser(bytes.NewReader(order))
		subrequest.Request.ContentLength = int64(len(order))
		asking.Go(func() { answers[i] = fetch(subrequest) })
	}
	asking.Wait()
	for _, a := range answers {
		if a.status == 0 {
			return r.errorResponse(http.StatusBadGateway, "One of the servers with the model has not answered, so it may still be loaded there.")
		}
		if a.status != http.StatusOK {
			return passOn(a.status, a.header, string(a.text))
		}
	}
	return passOn(http.StatusOK, answers[0].header, string(answers[0].text))
}
