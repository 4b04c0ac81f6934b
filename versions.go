package consistentring

import (
	"errors"
	"fmt"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/ring"
)

// Version is a group of upstreams that run one version of the app.
type Version struct {
	// The name, for `ring_version`, commands and metrics.
	Name string `json:"name"`

	// The part of the keys, or with pins of the newcomers, that the version gets, from 0 to 100.
	// Versions without one, and upstreams that are in no version, share the rest by weight.
	Percent *float64 `json:"percent,omitempty"`

	Upstreams []string `json:"upstreams"`
}

const versionUsage = `write "version <name> [<percent>%] <upstream>..."`

func parseVersion(args []string) (v Version, err error) {
	if len(args) < 2 {
		return v, errors.New(versionUsage)
	}
	v.Name, v.Upstreams = args[0], args[1:]
	number, marked := strings.CutSuffix(strings.TrimSpace(args[1]), "%")
	percent, err := parseFloat(number)
	switch {
	case marked && err != nil:
		return v, err
	case marked:
		v.Percent, v.Upstreams = &percent, args[2:]
	case err == nil:
		return v, fmt.Errorf("the share %s lacks its sign; write %[1]s%%", number)
	}
	return v, nil
}

var versionName = regexp.MustCompile(`^\w[\w.+-]{0,63}$`)

func (s *Selection) versions() (versions []placement.Version, err error) {
	for _, v := range s.Version {
		clean := placement.Version{Name: strings.ToLower(strings.TrimSpace(v.Name)), Percent: v.Percent}
		if !versionName.MatchString(clean.Name) {
			return nil, placement.Refuse("version", "%q cannot be a name; %s, with a name of up to 64 letters, digits, dots and dashes", v.Name, versionUsage)
		}
		for _, upstream := range v.Upstreams {
			clean.Upstreams = append(clean.Upstreams, placement.Expand(upstream)...)
		}
		if len(clean.Upstreams) == 0 || len(clean.Upstreams) > ring.MaxMembers {
			return nil, placement.Refuse("version", "%s needs 1 to %d upstreams; %s", clean.Name, ring.MaxMembers, versionUsage)
		}
		versions = append(versions, clean)
	}
	return versions, nil
}

// versionVar is the request variable with which an operator sends a request to a version.
const versionVar = "ring_version"

// readForDeploys finds what versions and "move page_load" need to know of a request.
func (e *exchange) readForDeploys(vars map[string]any) {
	r := e.policy.revision
	if r.Placement.Versions != nil && vars[versionVar] != nil {
		e.AskedVersion = strings.ToLower(strings.TrimSpace(caddy.ToString(vars[versionVar])))
	}
	e.IsPageLoad = r.MoveOnPageLoad && e.IsGet && isPageLoad(e.header)
}

// isPageLoad goes by Accept where browsers send no Sec-Fetch headers, as over plain HTTP. A prefetched page may never be shown.
func isPageLoad(header http.Header) bool {
	if header.Get("Sec-Purpose") != "" || header.Get("Purpose") != "" {
		return false
	}
	if destination := header.Get("Sec-Fetch-Dest"); destination != "" {
		return destination == "document"
	}
	return strings.HasPrefix(header.Get("Accept"), "text/html") && header.Get("Upgrade-Insecure-Requests") != ""
}

var (
	assetDestinations = []string{"script", "style", "font", "image", "worker", "sharedworker"}
	assetExtensions   = strings.Fields(".js .mjs .css .wasm .woff .woff2 .ttf .otf .png .jpg .jpeg .gif .svg .webp .avif .ico")
)

// IsForAsset implements route.Caller.
func (e *exchange) IsForAsset() bool {
	return slices.Contains(assetDestinations, e.header.Get("Sec-Fetch-Dest")) ||
		slices.Contains(assetExtensions, strings.ToLower(path.Ext(e.request.URL.Path))) && !isPageLoad(e.header)
}

func isHTML(response *http.Response) bool {
	return strings.HasPrefix(strings.ToLower(response.Header.Get("Content-Type")), "text/html")
}

// askOtherVersions finds the file that an open page of another version needs. Many apps answer an unknown path with their index page.
func (e *exchange) askOtherVersions(response *http.Response) *http.Response {
	if e.Pool.Table.Versions == nil || !e.IsGet || e.request.ContentLength > 0 {
		return nil
	}
	missing := response.StatusCode == http.StatusNotFound || response.StatusCode == http.StatusOK && isHTML(response)
	if !missing || !e.IsForAsset() {
		return nil
	}
	others := e.OtherVersions()
	for i, other := range others {
		// These stay out of Caddy's counts, or old tabs could keep a drain from ending.
		others[i] = standIn(other.String())
	}
	asset := e.askOthers(others, func(other *http.Response) bool {
		return (other.StatusCode/100 == 2 || other.StatusCode == http.StatusNotModified) && !isHTML(other)
	})
	if asset != nil {
		// That backend does not know the user, and would begin a session over the real one.
		asset.Header.Del("Set-Cookie")
	}
	return asset
}
