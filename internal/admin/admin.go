// Package admin serves the running config's rings on Caddy's admin API.
package admin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/metrics"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/source"
)

// Prefix begins every route.
const Prefix = "/consistent_ring/"

// maxBody is far above the 16 KiB that Caddy allows a request's headers, and so a key, by default.
const maxBody = 1 << 20

// Statuses is the answer of the status route.
type Statuses struct {
	Rings []report.Status `json:"rings"`
}

// LookupRequest is the body of the lookup route. Caddy logs admin URIs, and a key may be a secret.
type LookupRequest struct {
	Ring string `json:"ring,omitempty"`
	Pool string `json:"pool,omitempty"`
	Key  string `json:"key"`
}

// DrainRequest is the body of the drain and undrain routes. Upstream and Upstreams have addresses, identities or versions.
type DrainRequest struct {
	Ring      string   `json:"ring,omitempty"`
	Upstream  string   `json:"upstream,omitempty"`
	Upstreams []string `json:"upstreams,omitempty"`
	// Now also drops the members' pins, and Within does so after that time.
	Now    bool           `json:"now,omitempty"`
	Within caddy.Duration `json:"within,omitempty"`
}

// SwitchRequest is the body of the switch route. Now and Within are for the drain of the other versions.
type SwitchRequest struct {
	Ring    string         `json:"ring,omitempty"`
	Version string         `json:"version"`
	Now     bool           `json:"now,omitempty"`
	Within  caddy.Duration `json:"within,omitempty"`
}

// API is the admin module. Caddy builds it before the apps, so it looks rings up for each request.
type API struct{}

// CaddyModule returns the Caddy module information.
func (API) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.consistent_ring", New: func() caddy.Module { return API{} }}
}

// Provision registers the metrics too: after a refused reload, /metrics serves the
// registry of a config whose policies may never have been provisioned.
func (API) Provision(ctx caddy.Context) error { return metrics.Register(ctx.GetMetricsRegistry()) }

// Routes returns the admin routes.
func (API) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{{Pattern: Prefix, Handler: caddy.AdminHandlerFunc(serve)}}
}

var routes = map[string]map[string]caddy.AdminHandlerFunc{
	"status":  {http.MethodGet: answer(status)},
	"lookup":  {http.MethodPost: answer(lookup)},
	"drain":   {http.MethodPost: answer(steer(cluster.Process.Drain)), http.MethodGet: answer(drainState)},
	"undrain": {http.MethodPost: answer(steer(cluster.Process.Undrain))},
	"switch":  {http.MethodPost: answer(switchVersion)},
}

func serve(w http.ResponseWriter, r *http.Request) error {
	const known = "GET status, POST lookup, POST drain, GET drain, POST undrain or POST switch"
	methods, found := routes[strings.TrimPrefix(r.URL.Path, Prefix)]
	if !found {
		return refuse(http.StatusNotFound, fmt.Errorf("no such route under %s; use %s", Prefix, known))
	}
	if methods[r.Method] == nil {
		return refuse(http.StatusMethodNotAllowed, fmt.Errorf("wrong method; use %s", known))
	}
	r.Body = http.MaxBytesReader(w, r.Body, maxBody)
	return methods[r.Method](w, r)
}

func answer[T Statuses | report.Lookup | report.Drain](handle func(*http.Request) (T, error)) caddy.AdminHandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) error {
		result, err := handle(r)
		w.Header().Set("Content-Type", "application/json")
		if refusal, is := errors.AsType[caddy.APIError](err); is && errors.Is(refusal.Err, cluster.ErrNotReady) {
			// Caddy would log an error for each time that a switch asks, though waiting is its job.
			w.WriteHeader(refusal.HTTPStatus)
			return json.NewEncoder(w).Encode(caddy.APIError{Message: refusal.Err.Error()})
		}
		if err != nil {
			return err
		}
		return json.NewEncoder(w).Encode(result)
	}
}

// refuse returns the error by value, since Caddy makes a 500 of anything else.
func refuse(status int, err error) error {
	if err == nil {
		return nil
	}
	return caddy.APIError{HTTPStatus: status, Err: err}
}

func decode[T LookupRequest | DrainRequest | SwitchRequest](r *http.Request) (request T, err error) {
	body, err := io.ReadAll(r.Body)
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return request, refuse(http.StatusRequestEntityTooLarge, errors.New("the body is past the limit of 1 MiB"))
	}
	if err == nil {
		err = caddy.StrictUnmarshalJSON(body, &request)
	}
	if err != nil {
		return request, refuse(http.StatusBadRequest, fmt.Errorf("the body is not the JSON object that this route takes: %w", err))
	}
	return request, nil
}

// explain gives an error of the rings its status.
func explain(err error) error {
	switch {
	case errors.Is(err, cluster.ErrNoneRemains), errors.Is(err, cluster.ErrNotReady), errors.Is(err, cluster.ErrNameDrained):
		return refuse(http.StatusConflict, err)
	case errors.Is(err, cluster.ErrSeveralRings), errors.Is(err, cluster.ErrCannotSwitch):
		return refuse(http.StatusBadRequest, err)
	}
	return refuse(http.StatusNotFound, err)
}

func findRing(name string) (*cluster.Cluster, error) {
	found, err := cluster.Process.Find(name)
	return found, explain(err)
}

func status(r *http.Request) (Statuses, error) {
	statuses, rings := Statuses{Rings: []report.Status{}}, cluster.Process.Live()
	name, pool := r.URL.Query().Get("ring"), r.URL.Query().Get("pool")
	if name != "" {
		var err error
		if rings, err = cluster.Process.FindAll(name); err != nil {
			return statuses, explain(err)
		}
	}
	if pool != "" {
		chosen, err := findRing(name)
		if err != nil {
			return statuses, err
		}
		rings = []*cluster.Cluster{chosen}
	}
	cluster.RefreshPools(rings)
	for _, ring := range rings {
		status, err := ring.Status(pool)
		if err != nil {
			return statuses, refuse(http.StatusNotFound, err)
		}
		statuses.Rings = append(statuses.Rings, status)
	}
	return statuses, nil
}

func lookup(r *http.Request) (report.Lookup, error) {
	request, err := decode[LookupRequest](r)
	if err != nil {
		return report.Lookup{}, err
	}
	ring, err := findRing(request.Ring)
	if err != nil {
		return report.Lookup{}, err
	}
	text := source.Normalizer(ring.Sources())(source.ValueIn(ring.Sources(), request.Key))
	if text == "" {
		return report.Lookup{}, refuse(http.StatusBadRequest, errors.New("the key is empty; such a request is placed at random, or by the fallback policy"))
	}
	result, err := ring.Lookup(request.Pool, text)
	return result, refuse(http.StatusNotFound, err)
}

func steer(carryOut func(cluster.Order) (report.Drain, error)) func(*http.Request) (report.Drain, error) {
	return func(r *http.Request) (report.Drain, error) {
		request, err := decode[DrainRequest](r)
		if err != nil {
			return report.Drain{}, err
		}
		o := cluster.Order{Ring: request.Ring, Names: request.Upstreams, Now: request.Now, Within: time.Duration(request.Within)}
		if request.Upstream != "" || len(o.Names) == 0 {
			o.Names = append(o.Names, request.Upstream)
		}
		return give(o, carryOut)
	}
}

func switchVersion(r *http.Request) (report.Drain, error) {
	request, err := decode[SwitchRequest](r)
	if err != nil {
		return report.Drain{}, err
	}
	o := cluster.Order{Ring: request.Ring, Names: []string{request.Version}, Now: request.Now, Within: time.Duration(request.Within)}
	return give(o, cluster.Process.Switch)
}

// give checks an order, and has it carried out.
func give(o cluster.Order, carryOut func(cluster.Order) (report.Drain, error)) (report.Drain, error) {
	if o.Within < 0 || o.Within > 0 && o.Now {
		return report.Drain{}, refuse(http.StatusBadRequest, errors.New(`give either now, or within as a duration like "1h"`))
	}
	result, err := carryOut(o)
	return result, explain(err)
}

func drainState(r *http.Request) (report.Drain, error) {
	o := cluster.Order{Ring: r.URL.Query().Get("ring"), Names: r.URL.Query()["upstream"]}
	if o.Names == nil {
		o.Names = []string{""}
	}
	result, err := cluster.Process.DrainState(o)
	return result, explain(err)
}
