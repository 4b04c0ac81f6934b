package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/admin"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/cluster"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/report"
)

// An order may have to wait for DNS, and for the probes of two versions.
const adminTimeout, orderTimeout = 10 * time.Second, 30 * time.Second

var (
	errNoModule    = errors.New("the running Caddy was built without the consistent_ring module")
	errUnreachable = errors.New("cannot reach the admin API")
)

// findAdmin sets the address as "caddy reload" would. config is the content of --config, if that has been read.
func (c *common) findAdmin(config []byte) (err error) {
	c.address = strings.TrimSpace(c.address)
	if c.address != "" {
		return nil
	}
	file := c.config
	if config == nil {
		config, file, _, err = caddycmd.LoadConfig(file, c.adapter)
	}
	if err == nil {
		c.address, err = caddycmd.DetermineAdminAPIAddress("", config, file, c.adapter)
	}
	if err != nil {
		return fmt.Errorf("cannot find the admin API in the config, so name it with --address: %w", err)
	}
	c.address = caddy.NewReplacer().ReplaceKnown(c.address, "")
	return nil
}

type answer interface {
	admin.Statuses | report.Lookup | report.Drain | json.RawMessage
}

func get[A answer](c *common, route string, query url.Values) (A, error) {
	query.Set("ring", c.ring)
	return call[A](c, http.MethodGet, admin.Prefix+route+"?"+query.Encode(), nil)
}

func post[A answer, R admin.LookupRequest | admin.DrainRequest | admin.SwitchRequest](c *common, route string, request R) (result A, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return result, err
	}
	return call[A](c, http.MethodPost, admin.Prefix+route, bytes.NewReader(body))
}

func call[A answer](c *common, method, uri string, body io.Reader) (none A, err error) {
	if err := c.findAdmin(nil); err != nil {
		return none, err
	}
	timeout := adminTimeout
	if method == http.MethodPost {
		timeout = orderTimeout
	}
	var result A
	done := make(chan error, 1)
	// Caddy's client has no timeout, and keeps each connection open unless told otherwise.
	go func() {
		response, err := caddycmd.AdminAPIRequest(c.address, method, uri, http.Header{"Connection": {"close"}}, body)
		if err == nil {
			err = errors.Join(json.NewDecoder(response.Body).Decode(&result), response.Body.Close())
		}
		done <- err
	}()
	select {
	case err := <-done:
		return result, c.explain(err)
	case <-time.After(timeout):
		return none, fmt.Errorf("the admin API at %s gave no answer in %s", c.address, timeout)
	}
}

// explain digs the server's own message out of the text that Caddy's client makes of a refusal.
func (c *common) explain(err error) error {
	if err == nil {
		return nil
	}
	_, status, responded := strings.Cut(err.Error(), "caddy responded with error: HTTP ")
	code, body, _ := strings.Cut(status, ": ")
	var refusal caddy.APIError
	refused := json.Unmarshal([]byte(body), &refusal) == nil && refusal.Message != ""
	switch {
	case refused && refusal.Message == cluster.ErrNoRing.Error():
		return cluster.ErrNoRing
	case refused && strings.HasPrefix(refusal.Message, cluster.ErrNotReady.Error()+": "):
		return notReady(strings.TrimPrefix(refusal.Message, cluster.ErrNotReady.Error()+": "))
	case refused:
		return errors.New(refusal.Message)
	case code == "404":
		return fmt.Errorf("%w, or %s is not its admin API", errNoModule, c.address)
	case responded:
		return fmt.Errorf("%s answered with status %s; name Caddy's admin API with --address", c.address, code)
	}
	return fmt.Errorf("%w at %s; start Caddy or name it with --address: %w", errUnreachable, c.address, err)
}
